"""Runs a pretrained GPT-2 on tegula.ops, checks its logits against PyTorch's, and generates text.

pip install torch transformers
python examples/pytorch/language_model.py "A good compiler is"
"""

import argparse
from functools import partial

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from tegula import ops


def linear(layer, x):
    y = ops.matmul(x, layer.weight if isinstance(layer, Conv1D) else layer.weight.T)
    return y if layer.bias is None else y + layer.bias


def layer_norm(layer, x):
    return ops.rms_norm(x - x.mean(-1, keepdim=True), layer.weight, layer.eps) + layer.bias


def use_tegula(model):
    model.set_attn_implementation(ops.use_in_transformers())
    for weight in model.parameters():
        weight.data = weight.data.clone()  # Else one that lies unaligned in a mapped file is copied at each call.
    for layer in model.modules():
        if isinstance(layer, (torch.nn.Linear, Conv1D)):
            layer.forward = partial(linear, layer)
        elif isinstance(layer, torch.nn.LayerNorm):
            layer.forward = partial(layer_norm, layer)


@torch.inference_mode()
def check_and_generate(model, prompt, count):
    """Gives the prompt's tokens and `count` more, and the probability of each new one."""
    settings = {"max_new_tokens": count, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    original = model.generate(prompt, attention_mask=torch.ones_like(prompt), **settings).sequences
    expected = model(original).logits
    use_tegula(model)
    found = model(original).logits
    error = (found - expected).abs().max()
    print(f"The logits reach {expected.abs().max():.0f}, and are within {error:.1e} of PyTorch's.")
    # A GPU's matrix units cut float32 operands to 10 bits.
    torch.testing.assert_close(found, expected, rtol=0, atol=0.5 if prompt.is_cuda else 2e-3)

    generated = model.generate(prompt, attention_mask=torch.ones_like(prompt), **settings)
    print(f"The tokens {'are the same as' if torch.equal(generated.sequences, original) else 'differ from'} PyTorch's.")
    return generated.sequences[0], ops.softmax(torch.cat(generated.logits)).amax(-1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompt", nargs="?", default="The best way to learn a language is")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2's name on Hugging Face, or a folder")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, default=16)
    options = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.GPT2LMHeadModel.from_pretrained(options.model).to(options.device, torch.float32)
    model.generation_config.pad_token_id = tokenizer.eos_token_id
    prompt = tokenizer(options.prompt, return_tensors="pt").input_ids.to(options.device)
    tokens, probabilities = check_and_generate(model, prompt, options.tokens)
    print(f"{tokenizer.decode(tokens)!r}, with a mean probability of {probabilities.mean():.2f} for each new token")


if __name__ == "__main__":
    main()

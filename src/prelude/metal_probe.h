// Shows where this device's cooperative tensors keep their elements, and what it makes of one product in each form.
// A lane has 40 slots in each record: 8 of the left operand, 16 of the right and 16 of the sums.

template <class Tensor>
TG_FUNCTION void locate(thread Tensor& tensor, int slots, device float* places) {
  for (int i = 0; i < slots; ++i) {
    places[i] = -1.0f;
    if (int(tensor.get_capacity()) != slots) continue;
    places[i] = float(tensor.get_multidimensional_index(i)[1] * 32 + tensor.get_multidimensional_index(i)[0]);
  }
}

template <class Input>
TG_FUNCTION void locate_all(device float* places) {
  TG_TENSORS(Input, false, false);
  locate(left, 8, places);
  locate(right, 16, places + 8);
  locate(sums, 16, places + 24);
}

template <bool TransposeLeft, bool TransposeRight, class T>
TG_FUNCTION void multiply(device float* record, T first, T second) {
  alignas(16) T factors[24];
  alignas(16) float sums[16];
  for (int i = 0; i < 24; ++i) factors[i] = record[i] == 0.0f ? first : second;
  for (int i = 0; i < 16; ++i) sums[i] = 1.0f;
  tg::tensor_product<TransposeLeft, TransposeRight>(sums + 0, factors + 0, factors + 8);
  for (int i = 0; i < 16; ++i) record[24 + i] = sums[i];
}

// Record 0 gets the places. In the next four, 0 stands for a factor of -1 and 1 for a factor of 2.
template <class Input, class T>
TG_FUNCTION void probe_type(device float* records, T first, T second) {
  locate_all<Input>(records);
  multiply<false, false>(records + 1280, first, second);
  multiply<false, true>(records + 2 * 1280, first, second);
  multiply<true, false>(records + 3 * 1280, first, second);
  multiply<true, true>(records + 4 * 1280, first, second);
}

[[max_total_threads_per_threadgroup(32)]] kernel void probe(device float* records [[buffer(0)]],
                                                            uint lane [[thread_index_in_simdgroup]]) {
  probe_type<half>(records + lane * 40, tg::to_half(-1.0f), tg::to_half(2.0f));
  probe_type<bfloat>(records + (5 * 1280 + lane * 40), tg::to_bfloat16(-1.0f), tg::to_bfloat16(2.0f));
}

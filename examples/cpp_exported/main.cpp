// Runs the softmax that export.py saved, with the runtime alone: `exported FILE`.
#include <tegula/runtime.h>

#include <cmath>
#include <iostream>

int main(int count, char** words) try {
  if (count != 2) throw std::runtime_error("give the path of the file that export.py wrote");
  const tegula::Kernel softmax = tegula::load(words[1]);

  const int rows = 37, columns = 256;
  const float scale = 0.5;
  std::vector<float> x(rows * columns);
  for (size_t at = 0; at < x.size(); ++at) x[at] = 4 * std::sin(static_cast<float>(at));
  const tegula::Tensor input(x.data(), tegula::DType::Float32, {rows, columns});
  const tegula::Tensor y = softmax({input, scale})[0];

  for (int first = 0; first < rows * columns; first += columns) {
    double total = 0;
    for (int at = first; at < first + columns; ++at) total += std::exp(x[at] * scale);
    for (int at = first; at < first + columns; ++at) {
      const bool is_close = std::abs(y.data<float>()[at] * total / std::exp(x[at] * scale) - 1) < 1e-5;
      if (!is_close) throw std::runtime_error("element " + std::to_string(at) + " is wrong");
    }
  }
  std::cout << "The softmax for " << softmax.target() << " matches a plain loop.\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

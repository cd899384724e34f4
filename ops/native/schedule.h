// Sorts a product's rows by the matrix that they multiply.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace jaxir {

// Consecutive entries of `order` that multiply the same matrix.
struct Span {
  int64_t start, rows, choice;
};

struct Schedule {
  std::vector<int32_t> order;  // the live rows, by their choice
  std::vector<Span> spans;

  // Calls skip(row) for each row whose choice is outside [0, choices).
  template <class Skip>
  void make(const int32_t* choice, int64_t rows, int64_t choices, int64_t longest_span, Skip skip) {
    order.clear();
    spans.clear();
    for (int64_t row = 0; row < rows; ++row) {
      if (choice[row] >= 0 && choice[row] < choices) {
        order.push_back(row);
      } else {
        skip(row);
      }
    }
    if (choices > 1) std::sort(order.begin(), order.end(), [&](int a, int b) { return choice[a] < choice[b]; });
    for (int64_t i = 0; i < int64_t(order.size()); ++i) {
      if (spans.empty() || spans.back().choice != choice[order[i]] || spans.back().rows == longest_span) {
        spans.push_back({i, 0, choice[order[i]]});
      }
      ++spans.back().rows;
    }
  }
};

}  // namespace jaxir

// Runs one handler outside XLA, so that the kernels can be tested under a sanitizer or an emulator.
//
//   driver INSTRUCTION_SET HANDLER OPERANDS RESULTS
//
// Standard input holds the operands, the results' first contents, then the attributes as int32 arrays.
// Each is a line of XLA's type code, byte count, rank and sizes, then its bytes. Each gets a block of
// memory of exactly its size. The results' bytes go to standard output.
#include <cstdio>
#include <deque>
#include <iostream>
#include <string>

#include "ffi.cc"

using namespace jaxir;

struct Stored {
  std::vector<int64_t> shape;
  std::vector<char> bytes;
  XLA_FFI_Buffer buffer{};
};

int main(int, char** argv) {
  int set = 0;
  while (instruction_set(set) && std::string(instruction_set(set)) != argv[1]) ++set;
  configure(set, 3);

  std::deque<Stored> stored;
  std::vector<void*> buffers;
  for (int64_t type, size, rank; std::cin >> type >> size >> rank;) {
    Stored& s = stored.emplace_back(Stored{std::vector<int64_t>(rank), std::vector<char>(size)});
    for (int64_t& length : s.shape) std::cin >> length;
    std::cin.ignore().read(s.bytes.data(), size);
    s.buffer = {
        XLA_FFI_Buffer_STRUCT_SIZE, nullptr, XLA_FFI_DataType(type), s.bytes.data(), rank, s.shape.data()};
    buffers.push_back(&s.buffer);
  }

  const std::string handler = argv[2];
  const int64_t n = std::stoi(argv[3]), m = std::stoi(argv[4]);
  std::vector<XLA_FFI_ArgType> arg_types(n, XLA_FFI_ArgType_BUFFER);
  std::vector<XLA_FFI_RetType> ret_types(m, XLA_FFI_RetType_BUFFER);
  const XLA_FFI_Args args{XLA_FFI_Args_STRUCT_SIZE, nullptr, n, arg_types.data(), buffers.data()};
  const XLA_FFI_Rets rets{XLA_FFI_Rets_STRUCT_SIZE, nullptr, m, ret_types.data(), buffers.data() + n};
  const auto f = [&](int i) { return Floats(&stored[i].buffer); };
  const auto i = [&](int i) { return Ints(&stored[i].buffer); };
  const auto any = [&](int i) { return Any(&stored[i].buffer); };
  const auto attribute = [&](int k) {
    return ffi::Span<const int32_t>(i(n + m + k).typed_data(), i(n + m + k).element_count());
  };

  if (handler == "linear") {
    linear(f(0), i(1), i(2), {&args, 3}, {&rets, 0}, attribute(0), attribute(1), attribute(2)[0],
           attribute(3)[0]);
  } else if (handler == "transposed") {
    transposed(f(0), i(1), i(2), {&args, 3}, f(n), attribute(0), attribute(1));
  } else if (handler == "attention_gradient") {
    attention_gradient(f(0), f(1), f(2), f(3), i(4), f(5), f(6), f(n), f(n + 1), f(n + 2));
  } else if (handler == "conv2d") {
    conv2d(f(0), i(1), any(2), any(3), i(4), f(5), {&args, 6}, f(n), attribute(0)[0], attribute(1)[0],
           attribute(2)[0], attribute(3)[0], attribute(4)[0]);
  } else if (handler == "norm") {
    norm(f(0), f(1), f(2), {&args, 3}, f(n));
  } else if (handler == "rope") {
    rope(f(0), f(1), i(2), f(3), f(4), f(n), f(n + 1), attribute(0)[0]);
  } else if (handler == "convolution") {
    convolution(f(m > 1 ? n + 1 : 0), i(1), i(2), f(3), f(4), f(n), {&rets, 1});
  } else if (handler == "delta_rule") {
    delta_rule(f(m > 1 ? n + 1 : 0), i(1), i(2), {&args, 3}, f(n), {&rets, 1});
  } else if (handler == "mask") {
    mask(i(0), {&args, 1}, any(n));
  } else if (handler == "advance") {
    advance(i(0), i(1), {&args, 2}, i(n));
  } else {
    const int pool = m > 1 ? n + 1 : 9;  // which is among the results if it is written
    attention(f(0), f(1), f(2), i(3), i(4), i(5), f(6), f(7), i(8), any(pool), any(pool + 1), any(pool + 2),
              any(pool + 3), f(n), {&rets, 1}, attribute(0)[0], attribute(1)[0]);
  }
  for (int r = n; r < n + m; ++r) std::cout.write(stored[r].bytes.data(), stored[r].bytes.size());
}

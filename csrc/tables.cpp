// Writes block tables out from the pool's links, for attention to read: see backends/tables.py.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <stdexcept>

namespace nb = nanobind;

template <class T>
using Vector = nb::ndarray<T, nb::shape<-1>, nb::c_contig, nb::device::cpu>;
using Ints = Vector<const int32_t>;

NB_MODULE(tables, m) {
  m.def("fill", [](const Ints& parents, const Ints& last_blocks, const Ints& lengths,
                   const Vector<int32_t>& out) {
    const auto require = [](bool condition) {
      if (!condition) throw std::invalid_argument("the tables do not match the pool");
    };
    require(last_blocks.size() == lengths.size());
    int32_t *table = out.data(), *const end = table + out.size();
    for (size_t i = 0; i < lengths.size(); table += lengths(i++)) {
      require(lengths(i) > 0 && lengths(i) <= end - table);
      const int before = i ? lengths(i - 1) : 0;
      const int32_t* previous = table - before;
      for (int32_t at = lengths(i) - 1, block = last_blocks(i); at >= 0; at--) {
        if (at < before && previous[at] == block) {
          std::copy_n(previous, at + 1, table);
          break;
        }
        require(block >= 0 && size_t(block) < parents.size());
        table[at] = block;
        block = parents(block);
      }
    }
  });
}

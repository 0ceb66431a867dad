// Attention and its tangent, by an online softmax over blocks of keys. Each lane is a query, so
// nothing is summed across lanes, and a head may have any size.
// fmkernels/_kernels/attention/reference.py is the specification.
#include <omp.h>

#include <algorithm>

#include "attention/products.h"
#include "instruction_sets.h"
#include "rows/matrices.h"
#include "simd/functions.h"

namespace fm {
namespace {

// Arrays have the axes batch, head and position. Each input's tangent follows it by kTangent.
enum Array { kQuery, kKey, kValue, kMask, kOutput = 8, kOutputTangent, kTangent = 4 };
enum Option { kKeyCount, kKeyWidth, kValueWidth, kKeyGroup, kValueGroup, kCausal };

constexpr int kKeysPerBlock = 48;
// A block of keys is staged once for this many queries.
constexpr int kMostQueriesPerTask = 256;

template <class T>
class Worker {
  using V = Vec<T>;
  static constexpr int kTile = kColumns * kLanes<T>;  // queries

  // A tile's softmax so far. `drift` is the weighted mean of the scores' tangents.
  struct Softmax {
    V peak[kColumns], mass[kColumns], drift[kColumns];
  };

 public:
  Worker(const RowProblem& problem, const RowArguments& arguments, int queries)
      : problem_(problem),
        arguments_(arguments),
        key_width_(problem.options[kKeyWidth]),
        value_width_(problem.options[kValueWidth]),
        pitch_(rounded_up(rounded_up(std::max({key_width_, value_width_, kKeysPerBlock}), kRows),
                          kLanes<T>)),
        softmaxes_(queries / kTile),
        queries_(softmaxes_.size() * pitch_),
        sums_(queries_.size()),
        scores_(pitch_),
        biases_(pitch_),
        staging_(5 * kKeysPerBlock * pitch_ / kLanes<T>) {}

  void run(int64_t batch, int64_t head, int64_t first, int count) {
    const auto& options = problem_.options;
    for (int k = 0; k <= kOutputTangent; ++k) {
      const RowArray& array = problem_.arrays[k];
      const int input = k < kOutput ? k % kTangent : kQuery;
      const int64_t group = input == kKey     ? options[kKeyGroup]
                            : input == kValue ? options[kValueGroup]
                                              : 1;
      const int64_t offset = batch * array.strides[0] + head / group * array.strides[1];
      char* data = arguments_.data[k];
      heads_[k] = {data ? data + offset * element_size(array.dtype) : nullptr, array.dtype,
                   array.strides[2], array.step};
    }
    const auto each_tile = [&](auto action) FM_LAMBDA {
      for (int at = 0; at < count; at += kTile) {
        action(at / kTile, first + at, std::min(kTile, count - at));
      }
    };
    each_tile([&](int tile, int64_t query, int size) { start(tile, query, size); });
    const int64_t keys =
        options[kCausal] ? std::min(options[kKeyCount], first + count) : options[kKeyCount];
    for (first_key_ = 0; first_key_ < keys; first_key_ += kKeysPerBlock) {
      key_count_ = std::min<int64_t>(kKeysPerBlock, keys - first_key_);
      keys_.values = nullptr;
      each_tile([&](int tile, int64_t query, int size) { attend(tile, query, size); });
    }
    each_tile([&](int tile, int64_t query, int size) { finish(tile, query, size); });
  }

 private:
  static constexpr int kDualPitch = 2 * kTile;

  T* room(int index) { return reinterpret_cast<T*>(&staging_[0]) + index * kKeysPerBlock * pitch_; }
  static T* half(Dual<T>* rows, int index) { return reinterpret_cast<T*>(rows) + index * kTile; }

  // Rows of an array and of its tangent, from `column` on, with a row in each lane.
  void into_lanes(int array, int64_t query, int size, int64_t column, int width, Dual<T>* to) {
    for (int part : {0, 1}) {
      Matrix matrix = heads_[array + part * kTangent];
      if (matrix.data) matrix.data += column * matrix.step * element_size(matrix.dtype);
      const int rows = !matrix.data ? 0 : matrix.row_step ? size : 1;
      const T* staged = stage(matrix, query, rows, width, pitch_, room(4));
      if (rows > 1) {
        std::fill(room(4) + rows * pitch_, room(4) + kTile * pitch_, 0);
        transpose(staged, pitch_, kTile, width, half(to, part), kDualPitch);
        continue;
      }
      for (int i = 0; i < width; ++i) {
        std::fill_n(half(to + i, part), kTile, staged ? staged[i] : 0);
      }
    }
  }

  void start(int tile, int64_t query, int size) {
    into_lanes(kQuery, query, size, 0, key_width_, &queries_[tile * pitch_]);
    std::fill_n(&sums_[tile * pitch_], pitch_, Dual<T>{});
    softmaxes_[tile] = {};
    for (V& peak : softmaxes_[tile].peak) peak = splat<V>(std::numeric_limits<T>::lowest());
  }

  // Whether the mask leaves the tile any of the block's keys.
  bool read_mask(int64_t query, int size, int count) {
    into_lanes(kMask, query, size, first_key_, count, biases_.data());
    const bool is_boolean = heads_[kMask].dtype == Dtype::kBool;
    decltype(V{} < V{}) open{};
    for (int key = 0; key < count; ++key) {
      for (V& bias : biases_[key].value) {
        if (is_boolean) bias = bias != 0 ? V{} : splat<V>(-kInfinite<T>);
        open |= bias != -kInfinite<T>;
      }
    }
    return any_lane(open);
  }

  void stage_keys() {
    const auto staged = [&](int array, int width, int index) {
      return stage(heads_[array], first_key_, key_count_, width, pitch_, room(index));
    };
    keys_ = {staged(kKey, key_width_, 0), staged(kKey + kTangent, key_width_, 1), pitch_, 1};
    values_ = {staged(kValue, value_width_, 2), staged(kValue + kTangent, value_width_, 3), 1,
               pitch_};
  }

  __attribute__((noinline)) void attend(int tile, int64_t query, int size) {
    const bool causal = problem_.options[kCausal], masked = heads_[kMask].data;
    const int count =
        causal ? std::min<int64_t>(key_count_, query + size - first_key_) : key_count_;
    if (count <= 0 || (masked && !read_mask(query, size, count))) return;
    if (!keys_.values) stage_keys();
    Dual<T>* scores = scores_.data();
    multiply(keys_, &queries_[tile * pitch_], count, key_width_, scores,
             [](const Dual<T>&, Dual<T>& sum) FM_LAMBDA {
               unrolled<kColumns>([&](int c) FM_LAMBDA { sum.value[c] = sum.tangent[c] = V{}; });
             });

    Softmax& softmax = softmaxes_[tile];
    const T scale = arguments_.numbers[0];
    const bool on_diagonal = causal && first_key_ + count > query + 1;
    V decay[kColumns], shift[kColumns];
    for (int c = 0; c < kColumns; ++c) {
      V peak = softmax.peak[c];
      const V last_seen = iota<V>() + T(query - first_key_ + c * kLanes<T>);
      for (int key = 0; key < count; ++key) {
        V score = scale * scores[key].value[c];
        if (masked) score += biases_[key].value[c];
        if (on_diagonal) score = T(key) <= last_seen ? score : splat<V>(-kInfinite<T>);
        peak = max(scores[key].value[c] = score, peak);
      }
      decay[c] = weight_of((softmax.peak[c] - peak) * T(kLog2E));
      // Tangents are taken about their running mean, so that nothing cancels at the end.
      V mass = decay[c] * softmax.mass[c], excess{};
      for (int key = 0; key < count; ++key) {
        const V weight = weight_of((scores[key].value[c] - peak) * T(kLog2E));
        V tangent = scale * scores[key].tangent[c] - softmax.drift[c];
        if (masked) tangent += biases_[key].tangent[c];
        mass += scores[key].value[c] = weight;
        excess += weight * (scores[key].tangent[c] = tangent);
      }
      shift[c] = mass == 0 ? V{} : excess / mass;
      for (int key = 0; key < count; ++key) {
        scores[key].tangent[c] = scores[key].value[c] * (scores[key].tangent[c] - shift[c]);
      }
      softmax.peak[c] = peak;
      softmax.mass[c] = mass;
      softmax.drift[c] += shift[c];
    }
    multiply(values_, scores, value_width_, count, &sums_[tile * pitch_],
             [&](const Dual<T>& old, Dual<T>& sum) FM_LAMBDA {
               unrolled<kColumns>([&](int c) FM_LAMBDA {
                 sum.value[c] = decay[c] * old.value[c];
                 sum.tangent[c] = decay[c] * old.tangent[c] - shift[c] * sum.value[c];
               });
             });
  }

  void finish(int tile, int64_t query, int size) {
    Dual<T>* sums = &sums_[tile * pitch_];
    for (int c = 0; c < kColumns; ++c) {
      const V mass = softmaxes_[tile].mass[c], share = mass == 0 ? V{} : 1 / mass;
      for (int i = 0; i < value_width_; ++i) {
        sums[i].value[c] *= share;
        sums[i].tangent[c] *= share;
      }
    }
    for (int part : {0, 1}) {
      transpose(half(sums, part), kDualPitch, value_width_, kTile, room(4), pitch_);
      unstage(heads_[kOutput + part], query, size, value_width_, pitch_, room(4));
    }
  }

  const RowProblem& problem_;
  const RowArguments& arguments_;
  const int key_width_, value_width_;
  const int pitch_;  // room for any row, in whole vectors and whole products
  std::vector<Softmax> softmaxes_;
  std::vector<Dual<T>> queries_, sums_, scores_, biases_;
  std::vector<V> staging_;  // a block's keys, values and their tangents, and a tile on its way

  Matrix heads_[kMostRowArrays];
  int64_t first_key_;
  int key_count_;
  Factor<T> keys_, values_;
};

template <class T>
void run_tasks(const RowProblem& problem, const RowArguments& arguments) {
  const int64_t heads = problem.sizes[1], length = problem.sizes[2];
  const int64_t all_heads = problem.sizes[0] * heads;
  const bool shares = problem.rows * problem.width >= 16 * kElementsPerThread;
  const int threads = shares ? arguments.threads : 1;
  const int64_t wanted = std::max((length - 1) / kMostQueriesPerTask + 1,
                                  threads > 1 ? (4 * threads - 1) / all_heads + 1 : 1);
  const int queries = rounded_up((length - 1) / wanted + 1, kColumns * kLanes<T>);
  const int64_t parts = (length - 1) / queries + 1;
#pragma omp parallel num_threads(threads)
  {
    Worker<T> worker(problem, arguments, queries);
#pragma omp for schedule(dynamic) nowait
    for (int64_t task = 0; task < all_heads * parts; ++task) {
      // Causal attention has the most work in its last queries, so those come first.
      const int64_t head = task / parts, first = (parts - 1 - task % parts) * queries;
      worker.run(head / heads, head % heads, first, std::min<int64_t>(queries, length - first));
    }
  }
}

}  // namespace

std::string FM_ISA::run_attention(const RowProblem& problem, const RowArguments& arguments) {
  const bool wide = problem.arrays[kQuery].dtype == Dtype::kFloat64;
  (wide ? run_tasks<double> : run_tasks<float>)(problem, arguments);
  return {};
}

}  // namespace fm

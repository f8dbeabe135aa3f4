// Sums the gradients of each row and updates it, in one pass. Also draws new rows.
//
// The representative of an id walks a chain of its duplicates, and adds their gradients. So that a
// frequent id makes no long chain, duplicates beyond the first few add theirs to an overflow row
// beforehand. structs.py and rule.py describe the structs and the methods.
#include "../rows/numbers.cuh"
#include "../rows/rows.cuh"

constexpr int THREADS = 256, LONGEST_CHAIN = 32, OVERFLOWS = -1;

// A Link starts as zeros. `next` is an item's number plus 1. Only a representative counts
// `duplicates`.
struct __align__(8) Link {
  int duplicates, next;
};
// A StepSize has the factors that depend on how many steps a row has taken.
struct __align__(8) StepSize {
  float lr, second_bias;
};
struct GradientChains {
  const int* representatives;
  Link* links;
  u32 *overflow_count, *overflow_row_of;
  u8* overflow_rows;
  StepSize* step_sizes;
};
struct IndexedRows {
  StridedRows rows;
  const i64* ids;
};

enum UpdateMethod : i64 { ADD, SGD, ADAM, ADAGRAD, RMSPROP };
struct Rounding {
  const i64* keys;
  u64 seed;
};
// What the two method parameters mean depends on the method. `UpdateRule` in rule.py has the table.
struct UpdateFactors {
  float scale, lr, decay, shrink;
  float method_param1, method_param2, one_minus_param1, one_minus_param2;
  float eps, log_beta1, log_beta2, padding;
};

__device__ __forceinline__ u8* row_of(const IndexedRows& column, i64 i) {
  return column.rows.length ? row_at(column.rows, id_at(column.ids, i)) : nullptr;
}

// Puts each duplicate in its representative's chain, or marks it as overflowing. Representatives
// also count their rows' steps here: in `update`, waiting for that load would cost a sixth more.
extern "C" __global__ void link(i64 count, GradientChains chains, IndexedRows steps,
                                UpdateMethod method, UpdateFactors f) {
  const i64 i = thread_number();
  const int representative = i < count ? chains.representatives[i] : -1;
  if (representative == i && chains.step_sizes) {
    int& step = *(int*)row_of(steps, i);
    const float before = step;
    if (step < 0x7FFFFFFF) step++;
    const float lr_decay = f.method_param1;  // Adagrad's, the only other method that counts steps
    chains.step_sizes[i] = method == ADAM ? StepSize{.lr = f.lr / -expm1f((before + 1) * f.log_beta1),
                                                     .second_bias = rsqrtf(-expm1f((before + 1) * f.log_beta2))}
                                          : StepSize{.lr = f.lr / (1 + before * lr_decay), .second_bias = 1};
  }
  if (representative < 0 || representative == i) return;
  Link& first = chains.links[representative];
  int before = __ldcg(&first.duplicates);
  if (before <= LONGEST_CHAIN) before = atomicAdd(&first.duplicates, 1);
  if (before == LONGEST_CHAIN)
    chains.overflow_row_of[representative] = atomicAdd(chains.overflow_count, 1);
  chains.links[i].next = before < LONGEST_CHAIN ? atomicExch(&first.next, i + 1) : OVERFLOWS;
}

__device__ __forceinline__ void add_to(float* sum, float value) { atomicAdd(sum, value); }
__device__ __forceinline__ void add_to(double* sum, double value) { atomicAdd(sum, value); }
__device__ __forceinline__ void add_to(i64* sum, i64 value) { atomicAdd((u64*)sum, value); }

// Adds the gradients that overflowed to their rows. A warp looks at 32 items, and takes those in
// turn.
template <typename T>
__device__ __forceinline__ void overflow(i64 count, const GradientChains& chains, const StridedRows& grads,
                                         TypeCode type, i64 scalars) {
  const i64 i = thread_number(), lane = threadIdx.x % 32;
  const bool over = i < count && chains.links[i].next == OVERFLOWS;
  const u32 own = over ? chains.overflow_row_of[chains.representatives[i]] : 0;
  for (u32 left = __ballot_sync(ALL_LANES, over); left; left &= left - 1) {
    const int from = __ffs(left) - 1;
    T* sums = (T*)chains.overflow_rows + __shfl_sync(ALL_LANES, own, from) * scalars;
    const u8* row = row_at(grads, i - lane + from);
    for (i64 k = lane; k < scalars; k += 32) add_to(sums + k, load_number<T>(type, row, k));
  }
}

// Updates one weight `w` by its gradient `g`, with its first and second states `m` and `v`.
__device__ __forceinline__ void apply(UpdateMethod method, const UpdateFactors& f,
                                      StepSize step_size, float g, float& w, float& m, float& v) {
  if (method == ADD) {
    w += g;
    return;
  }
  g = g * f.scale + f.decay * w;
  if (method == SGD) {
    const float& momentum = f.method_param1;
    const float& nesterov = f.method_param2;  // 1 or 0
    m = momentum * m + g;
    w -= f.lr * (nesterov ? g + momentum * m : m);
  } else if (method == ADAM) {
    const float& beta1 = f.method_param1;
    const float& beta2 = f.method_param2;
    m = beta1 * m + f.one_minus_param1 * g;
    v = beta2 * v + f.one_minus_param2 * g * g;
    w = w * f.shrink - __fdividef(step_size.lr * m, sqrtf(v) * step_size.second_bias + f.eps);
  } else {
    const float& alpha = f.method_param1;        // RMSprop's
    const float& initial_sum = f.method_param2;  // Adagrad's, and 0 for RMSprop
    m = method == ADAGRAD ? m + g * g : alpha * m + f.one_minus_param1 * g * g;
    w -= __fdividef(step_size.lr * g, sqrtf(m + initial_sum) + f.eps);
  }
}

// Rounds to one of the two nearest half-precision values, so that the expected result is `value`.
__device__ __forceinline__ float round_stochastically(TypeCode type, float value, u64 random) {
  const u16 nearest_bits = narrow(type, value);
  const float nearest = widen(type, nearest_bits);
  const float other =
      widen(type, fabsf(value) > fabsf(nearest) ? nearest_bits + 1 : nearest_bits - 1);
  const float chance = (value - nearest) / (other - nearest);  // 0 or NaN if either is not finite
  return u32(random >> 40) * 0x1p-24f < chance ? other : nearest;
}

// Sums each representative's chain, and updates its row. 2^`lane_bits` lanes share a row. States
// that a method lacks have no rows.
template <typename T, int N, bool STOCHASTIC>
__device__ __forceinline__ void update(i64 count, const GradientChains& chains, const StridedRows& grads,
                                       TypeCode grad_type, i64 packs, int lane_bits,
                                       const IndexedRows& weights, TypeCode type,
                                       const IndexedRows& first, const IndexedRows& second,
                                       UpdateMethod method, const UpdateFactors& f,
                                       const Rounding& rounding) {
  typedef Pack<T, N> Values;
  constexpr bool TRAINS = sizeof(T) == 4;
  const i64 i = thread_number() >> lane_bits;
  if (i >= count) return;
  if ((chains.representatives[i] != i) | (id_at(weights.ids, i) < 0)) return;  // both loads at once
  const Link link = chains.links[i];
  const StepSize step_size = chains.step_sizes ? chains.step_sizes[i] : StepSize{.lr = f.lr, .second_bias = 1};
  u8* w_row = row_of(weights, i);
  Values *m_row = TRAINS ? (Values*)row_of(first, i) : nullptr,
         *v_row = TRAINS ? (Values*)row_of(second, i) : nullptr;

  for (i64 k = threadIdx.x & (1 << lane_bits) - 1; k < packs; k += 1 << lane_bits) {
    Values g = load_pack<T, N>(grad_type, row_at(grads, i), k), w = load_pack<T, N>(type, w_row, k);
    Values m = m_row ? m_row[k] : Values{}, v = v_row ? v_row[k] : Values{};
    auto add = [&](const Values more) {
#pragma unroll
      for (int j = 0; j < N; j++) g.at[j] += more.at[j];
    };
    for (int next = link.next; next; next = chains.links[next - 1].next)
      add(load_pack<T, N>(grad_type, row_at(grads, next - 1), k));
    if (link.duplicates > LONGEST_CHAIN)
      add(((Values*)chains.overflow_rows)[chains.overflow_row_of[i] * packs + k]);
#pragma unroll
    for (int j = 0; j < N; j++)
      if constexpr (TRAINS) apply(method, f, step_size, g.at[j], w.at[j], m.at[j], v.at[j]);
      else w.at[j] += g.at[j];
    if constexpr (STOCHASTIC) {
      const u64 row_seed = fold(fold(0, rounding.seed), rounding.keys[i]);
#pragma unroll
      for (int j = 0; j < N; j++)
        w.at[j] = round_stochastically(type, w.at[j], fold(row_seed, k * N + j));
    }
    store_pack(type, w_row, k, w);
    if (m_row) m_row[k] = m;
    if (v_row) v_row[k] = v;
  }
}

#define OVERFLOW(name, T)                                                                                        \
  extern "C" __global__ void overflow_##name(i64 count, GradientChains chains, StridedRows grads, TypeCode type, \
                                             i64 scalars) {                                                      \
    overflow<T>(count, chains, grads, type, scalars);                                                            \
  }
OVERFLOW(float, float)
OVERFLOW(double, double)
OVERFLOW(integer, i64)

#define UPDATE(name, T, N, STOCHASTIC)                                                                                 \
  extern "C" __global__ void __launch_bounds__(THREADS)                                                                \
      update_##name(i64 count, GradientChains chains, StridedRows grads, TypeCode grad_type, i64 packs, i64 lane_bits, \
                    IndexedRows weights, TypeCode type, IndexedRows first, IndexedRows second, UpdateMethod method,    \
                    UpdateFactors f, Rounding rounding) {                                                              \
    update<T, N, STOCHASTIC>(count, chains, grads, grad_type, packs, lane_bits, weights, type, first, second, method,  \
                             f, rounding);                                                                             \
  }
UPDATE(float4, float, 4, false)
UPDATE(float, float, 1, false)
UPDATE(float4_stochastic, float, 4, true)
UPDATE(float_stochastic, float, 1, true)
UPDATE(double, double, 1, false)
UPDATE(integer, i64, 1, false)

// Writes normal values, each a function of the seed, its row's key and its column.
extern "C" __global__ void random_normal(i64 count, const i64* keys, u8* out, TypeCode type,
                                         i64 scalars, u64 seed, double deviation) {
  const i64 i = thread_number();
  if (i >= count) return;
  const u64 bits = fold(fold(seed, keys[i / scalars]), i % scalars);
  const double radius = sqrt(-2 * log(((bits >> 32) + 0.5) * 0x1p-32));
  store_number(type, out, i, float(deviation * radius * cospi(u32(bits) * 0x1p-31)));
}

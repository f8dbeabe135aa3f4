// Sums the gradients of each row and updates it, in one pass. Also draws new rows.
//
// A leader walks a chain of its followers' gradients. So that a frequent id makes no long chain,
// followers beyond the first few add theirs to a spare row beforehand.
#include "../rows/numbers.cuh"
#include "../rows/rows.cuh"

constexpr int THREADS = 256, LONGEST_CHAIN = 32, OVERFLOWS = -1;

// Starts as zeros. `next` is an item's number plus 1, and `followers` is a leader's.
struct __align__(8) Link { int followers, next; };
struct __align__(8) Pace { float lr, second_bias; };  // what a row's count of steps makes of them
struct Chains { const int* leaders; Link* links; u32 *spare_count, *spare_of; u8* spares; Pace* paces; };
struct Column { Rows rows; const i64* ids; };

enum Rule : i64 { ADD, SGD, ADAM, ADAGRAD, RMSPROP };
struct Rounding { const i64* keys; u64 seed; };
struct Factors { float scale, lr, decay, shrink, a, b, not_a, not_b, eps, log_a, log_b, unused; };

__device__ __forceinline__ u8* row_of(const Column& column, i64 i) {
  return column.rows.length ? row_at(column.rows, id_at(column.ids, i)) : nullptr;
}

// Leaders count their rows' steps here. In `update`, waiting for that load would cost a sixth more.
extern "C" __global__ void link(i64 count, Chains chains, Column steps, Rule rule, Factors f) {
  const i64 i = thread_number();
  const int leader = i < count ? chains.leaders[i] : -1;
  if (leader == i && chains.paces) {
    int& step = *(int*)row_of(steps, i);
    const float before = step;
    if (step < 0x7FFFFFFF) step++;
    chains.paces[i] = rule == ADAM ? Pace{f.lr / -expm1f((before + 1) * f.log_a), rsqrtf(-expm1f((before + 1) * f.log_b))}
                                   : Pace{f.lr / (1 + before * f.a), 1};
  }
  if (leader < 0 || leader == i) return;
  Link& first = chains.links[leader];
  int before = __ldcg(&first.followers);
  if (before <= LONGEST_CHAIN) before = atomicAdd(&first.followers, 1);
  if (before == LONGEST_CHAIN) chains.spare_of[leader] = atomicAdd(chains.spare_count, 1);
  chains.links[i].next = before < LONGEST_CHAIN ? atomicExch(&first.next, i + 1) : OVERFLOWS;
}

__device__ __forceinline__ void add_to(float* sum, float value) { atomicAdd(sum, value); }
__device__ __forceinline__ void add_to(double* sum, double value) { atomicAdd(sum, value); }
__device__ __forceinline__ void add_to(i64* sum, i64 value) { atomicAdd((u64*)sum, value); }

// A warp looks at 32 items, and takes those that overflow in turn.
template <typename T>
__device__ __forceinline__ void overflow(i64 count, const Chains& chains, const Rows& grads, Number kind,
                                         i64 numbers) {
  const i64 i = thread_number(), lane = threadIdx.x % 32;
  const bool over = i < count && chains.links[i].next == OVERFLOWS;
  const u32 own = over ? chains.spare_of[chains.leaders[i]] : 0;
  for (u32 left = __ballot_sync(ALL_LANES, over); left; left &= left - 1) {
    const int from = __ffs(left) - 1;
    T* sums = (T*)chains.spares + __shfl_sync(ALL_LANES, own, from) * numbers;
    const u8* row = row_at(grads, i - lane + from);
    for (i64 k = lane; k < numbers; k += 32) add_to(sums + k, load_number<T>(kind, row, k));
  }
}

__device__ __forceinline__ void apply(Rule rule, const Factors& f, Pace pace, float g, float& w, float& m,
                                      float& v) {
  if (rule == ADD) return void(w += g);
  g = g * f.scale + f.decay * w;
  if (rule == SGD) {  // `a` is the momentum, and `b` is 1 for Nesterov's
    m = f.a * m + g;
    w -= f.lr * (f.b ? g + f.a * m : m);
  } else if (rule == ADAM) {
    m = f.a * m + f.not_a * g;
    v = f.b * v + f.not_b * g * g;
    w = w * f.shrink - __fdividef(pace.lr * m, sqrtf(v) * pace.second_bias + f.eps);
  } else {  // Adagrad's `b` is where its sums start
    m = rule == ADAGRAD ? m + g * g : f.a * m + f.not_a * g * g;
    w -= __fdividef(pace.lr * g, sqrtf(m + f.b) + f.eps);
  }
}

// Rounds to one of the two nearest half-precision values, so that the expected result is `value`.
__device__ __forceinline__ float round_stochastically(Number kind, float value, u64 random) {
  const u16 nearest_bits = narrow(kind, value);
  const float nearest = widen(kind, nearest_bits);
  const float other = widen(kind, fabsf(value) > fabsf(nearest) ? nearest_bits + 1 : nearest_bits - 1);
  const float chance = (value - nearest) / (other - nearest);  // 0 or NaN if either is not finite
  return u32(random >> 40) * 0x1p-24f < chance ? other : nearest;
}

// 2^`shift` lanes share a row. States that a rule lacks have no rows.
template <typename T, int N, bool STOCHASTIC>
__device__ __forceinline__ void update(i64 count, const Chains& chains, const Rows& grads, Number grad_kind,
                                       i64 packs, int shift, const Column& weights, Number kind,
                                       const Column& first, const Column& second, Rule rule, const Factors& f,
                                       const Rounding& rounding) {
  typedef Pack<T, N> Values;
  constexpr bool TRAINS = sizeof(T) == 4;
  const i64 i = thread_number() >> shift;
  if (i >= count) return;
  if ((chains.leaders[i] != i) | (id_at(weights.ids, i) < 0)) return;  // both loads at once
  const Link link = chains.links[i];
  const Pace pace = chains.paces ? chains.paces[i] : Pace{f.lr, 1};
  u8* w_row = row_of(weights, i);
  Values *m_row = TRAINS ? (Values*)row_of(first, i) : nullptr, *v_row = TRAINS ? (Values*)row_of(second, i) : nullptr;

  for (i64 k = threadIdx.x & (1 << shift) - 1; k < packs; k += 1 << shift) {
    Values g = load_pack<T, N>(grad_kind, row_at(grads, i), k), w = load_pack<T, N>(kind, w_row, k);
    Values m = m_row ? m_row[k] : Values{}, v = v_row ? v_row[k] : Values{};
    auto add = [&](const Values more) {
#pragma unroll
      for (int j = 0; j < N; j++) g.at[j] += more.at[j];
    };
    for (int next = link.next; next; next = chains.links[next - 1].next)
      add(load_pack<T, N>(grad_kind, row_at(grads, next - 1), k));
    if (link.followers > LONGEST_CHAIN) add(((Values*)chains.spares)[chains.spare_of[i] * packs + k]);
#pragma unroll
    for (int j = 0; j < N; j++)
      if constexpr (TRAINS) apply(rule, f, pace, g.at[j], w.at[j], m.at[j], v.at[j]);
      else w.at[j] += g.at[j];
    if constexpr (STOCHASTIC) {
      const u64 row_seed = fold(fold(0, rounding.seed), rounding.keys[i]);
#pragma unroll
      for (int j = 0; j < N; j++) w.at[j] = round_stochastically(kind, w.at[j], fold(row_seed, k * N + j));
    }
    store_pack(kind, w_row, k, w);
    if (m_row) m_row[k] = m;
    if (v_row) v_row[k] = v;
  }
}

#define OVERFLOW(name, T)                                                                         \
  extern "C" __global__ void overflow_##name(i64 count, Chains chains, Rows grads, Number kind,   \
                                             i64 numbers) {                                       \
    overflow<T>(count, chains, grads, kind, numbers);                                             \
  }
OVERFLOW(real, float)
OVERFLOW(double, double)
OVERFLOW(whole, i64)

#define UPDATE(name, T, N, STOCHASTIC)                                                              \
  extern "C" __global__ void __launch_bounds__(THREADS) update_##name(                              \
      i64 count, Chains chains, Rows grads, Number grad_kind, i64 packs, i64 shift, Column weights, \
      Number kind, Column first, Column second, Rule rule, Factors f, Rounding rounding) {          \
    update<T, N, STOCHASTIC>(count, chains, grads, grad_kind, packs, shift, weights, kind, first,   \
                             second, rule, f, rounding);                                            \
  }
UPDATE(reals, float, 4, false)
UPDATE(real, float, 1, false)
UPDATE(reals_stochastic, float, 4, true)
UPDATE(real_stochastic, float, 1, true)
UPDATE(double, double, 1, false)
UPDATE(whole, i64, 1, false)

// Normal values, each a function of the seed, its row's key and its column.
extern "C" __global__ void draw(i64 count, const i64* keys, u8* out, Number kind, i64 numbers, u64 seed,
                                double spread) {
  const i64 i = thread_number();
  if (i >= count) return;
  const u64 bits = fold(fold(seed, keys[i / numbers]), i % numbers);
  const double radius = sqrt(-2 * log(((bits >> 32) + 0.5) * 0x1p-32));
  store_number(kind, out, i, float(spread * radius * cospi(u32(bits) * 0x1p-31)));
}

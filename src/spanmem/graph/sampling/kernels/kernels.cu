// A hop is four kernels: measure, draw, tally and number. Sizes stay on the device, in cells.
#include "scanned.cuh"

constexpr u32 UNNUMBERED = 0x80000000u;
constexpr u64 NO_KEY = ~0ull, BATCH_STEP = 0x2545F4914F6CDD1Dull;
constexpr i64 MOST_FOR_A_WARP = 2048, MOST_SCANNED = 0xFFFFFFFFll;

// What may rule an edge out, besides its weight. Each takes registers, so draws without it have their own kernels.
enum Filters { NO_FILTERS, TIMES, TIMES_AND_LINKS };

#define KERNEL extern "C" __global__ __launch_bounds__(THREADS) void
#define GIVEN const __grid_constant__

// Puts a mark on a node unless it has a lower one, and gives its slot.
__device__ __forceinline__ u32 claim(const Nodes& nodes, i64 batch, i64 node, u32 mark) {
  u64 slot = node;
  if (nodes.keys) {
    const u64 key = batch * nodes.span + node;
    for (slot = __umul64hi(fold(0, key), nodes.slots);; slot = slot + 1 < nodes.slots ? slot + 1 : 0) {
      const u64 found = atomicCAS(nodes.keys + slot, NO_KEY, key);
      if (found == NO_KEY || found == key) break;
    }
  }
  atomicMin(nodes.marks + slot, mark);
  return slot;
}

__device__ __forceinline__ i64 seed_at(const Seeds& seeds, i64 i) {
  return seeds.width == 8 ? ((const i64*)seeds.ids)[i] : ((const int*)seeds.ids)[i];
}

KERNEL plant(i64 count, GIVEN Seeds seeds, GIVEN Nodes nodes, GIVEN Bed bed) {
  const i64 i = thread_number();
  if (i >= count) return;
  if (i == 0) *bed.size = count, *bed.seed = seeds.seed;
  const i64 node = nodes.ids[i] = seed_at(seeds, i), batch = nodes.batch ? seeds.first + i : 0;
  if (nodes.batch) nodes.batch[i] = batch;
  if (bed.limits) {
    const i64 limit = bed.limits[batch] = seeds.times[i];
    if (bed.real_limits && isnan(__longlong_as_double(limit))) bed.faults[BAD_SEED_TIME] = i;
  }
  if (u64(node) < nodes.span) claim(nodes, batch, node, i);
  else bed.faults[BAD_SEED] = i;
}

// In place of measure and draw, for sources that are known.
KERNEL enter(i64 count, GIVEN Seeds given, GIVEN Nodes nodes, GIVEN Drawn drawn, GIVEN Scratch scratch) {
  const i64 i = thread_number();
  if (i >= count) return;
  if (i == 0) *drawn.size = count;
  i64 node = seed_at(given, i);
  if (u64(node) >= nodes.span) node = 0, scratch.faults[BAD_NEIGHBOUR] = i;
  drawn.slots[i] = claim(nodes, 0, node, UNNUMBERED | i);
}

__device__ __forceinline__ Span edges_of(const Hop& hop, i64 i, i64 node) {
  const Edges& edges = hop.edges;
  if (u64(node) >= edges.targets) return {};
  const Span span = edges.offsets ? Span{edges.offsets.integer(node), edges.offsets.integer(node + 1)}
                                  : Span{hop.targets.spans[2 * i], hop.targets.spans[2 * i + 1]};
  if (0 <= span.start && span.start <= span.stop && span.stop <= edges.places) return span;
  hop.scratch.faults[BAD_OFFSETS] = node;
  return {};
}

// The targets that a block has in hand, one for each thread.
struct Tile {
  i64 starts[THREADS], degrees[THREADS];
  u64 streams[THREADS];
  bool scanned[THREADS];

  // Gives this thread's degree.
  __device__ i64 load(const Hop& hop, i64 i, i64 stop) {
    const Targets& targets = hop.targets;
    Span span = {};
    if (i < stop) {
      const i64 node = targets.ids[i];
      span = edges_of(hop, i, node);
      const u64 seed = targets.seeds[i * targets.seed_step] + (targets.batch ? targets.batch[i] * BATCH_STEP : 0);
      streams[threadIdx.x] = fold(fold(seed, hop.rule.salt), node);
    }
    starts[threadIdx.x] = span.start;
    return degrees[threadIdx.x] = span.size();
  }

  // After `load`, in kernels that scan. A target with no weights, times or excluded links needs no scan.
  template <Filters FILTERS>
  __device__ bool decide_scan(const Hop& hop, i64 i) {
    bool scans = degrees[threadIdx.x] > 0;
    if (FILTERS == TIMES_AND_LINKS && scans && !hop.edges.weights && !hop.edges.times) scans = excluded_sources(hop, i).count > 0;
    return scanned[threadIdx.x] = scans;
  }

  // Calls visit(group, t, target) for each that is scanned: by a warp, or if it has many edges by the block.
  template <Filters FILTERS, typename Visit>
  __device__ void for_each(const Hop& hop, i64 first, int count, Visit visit) const {
    const auto target = [&](int t) {
      const Targets& targets = hop.targets;
      const bool has_times = FILTERS != NO_FILTERS && hop.edges.times;
      const i64 limit = has_times ? targets.limits[targets.batch ? targets.batch[first + t] : first + t] : 0;
      const bool real_limit = targets.real_limits ? targets.real_limits[first + t] : hop.rule.real_limits;
      const ExcludedSources excluded = FILTERS == TIMES_AND_LINKS ? excluded_sources(hop, first + t) : ExcludedSources{nullptr, 0};
      return Target{hop, targets.ids + first + t, starts[t], degrees[t], limit, streams[t], has_times, real_limit, excluded};
    };
    __syncthreads();
    for (int t = threadIdx.x / 32; t < count; t += WARPS)
      if (scanned[t] && degrees[t] <= MOST_FOR_A_WARP) visit(Warp(), t, target(t));
    if (__syncthreads_or(scanned[threadIdx.x] && degrees[threadIdx.x] > MOST_FOR_A_WARP))
      for (int t = 0; t < count; t++)
        if (scanned[t] && degrees[t] > MOST_FOR_A_WARP) visit(Block(), t, target(t));
    __syncthreads();
  }
};

__device__ __forceinline__ Span share_of(const Targets& targets) {
  return share_of(count_in(targets.start), count_in(targets.stop));
}

KERNEL measure(GIVEN Hop hop) {
  const Span mine = share_of(hop.targets);
  i64 sum = 0;
  for (i64 i = mine.start + threadIdx.x; i < mine.stop; i += THREADS)
    sum += taken(hop.rule, edges_of(hop, i, hop.targets.ids[i]).size());
  sum = Block::sum(sum);
  if (threadIdx.x == 0) hop.scratch.sums[blockIdx.x] = sum;
}

template <Filters FILTERS>
__device__ __forceinline__ void measure_share(const Hop& hop) {
  __shared__ Tile tile;
  const Span mine = share_of(hop.targets);
  i64 sum = 0;
  for (i64 first = mine.start; first < mine.stop; first += THREADS) {
    const i64 i = first + threadIdx.x;
    if (tile.load(hop, i, mine.stop) > MOST_SCANNED)
      tile.degrees[threadIdx.x] = 0, hop.scratch.faults[BAD_DEGREE] = hop.targets.ids[i];
    const bool scans = tile.decide_scan<FILTERS>(hop, i);
    if (i < mine.stop) sum += hop.scratch.takes[i] = scans ? 0 : taken(hop.rule, tile.degrees[threadIdx.x]);
    tile.for_each<FILTERS>(hop, first, min(mine.stop - first, i64(THREADS)), [&](auto group, int t, const Target& target) {
      const i64 count = count_taken<decltype(group)>(target);
      if (group.lane() == 0) sum += hop.scratch.takes[first + t] = count;
    });
  }
  sum = Block::sum(sum);
  if (threadIdx.x == 0) hop.scratch.sums[blockIdx.x] = sum;
}

KERNEL measure_weighted(GIVEN Hop hop) { measure_share<NO_FILTERS>(hop); }
KERNEL measure_timed(GIVEN Hop hop) { measure_share<TIMES>(hop); }
KERNEL measure_excluding(GIVEN Hop hop) { measure_share<TIMES_AND_LINKS>(hop); }

// Notes that the hop's edge number `edge` is the one at `place`, into target i.
__device__ __forceinline__ void link(const Hop& hop, i64 edge, i64 i, i64 place) {
  const Edges& edges = hop.edges;
  hop.drawn.cols[edge] = i;
  i64 node = hop.nodes.marks ? edges.neighbours.integer(place) : 0;
  if (hop.drawn.ids) hop.drawn.ids[edge] = edges.ids ? edges.ids.integer(place) : place;
  if (!hop.nodes.marks) return;
  if (u64(node) >= edges.sources) node = 0, hop.scratch.faults[BAD_NEIGHBOUR] = hop.targets.ids[i];
  hop.drawn.slots[edge] = claim(hop.nodes, hop.nodes.batch ? hop.targets.batch[i] : 0, node, UNNUMBERED | edge);
}

template <bool SCANNED, bool FEW = false, Filters FILTERS = SCANNED ? TIMES_AND_LINKS : NO_FILTERS>
__device__ __forceinline__ void draw_share(const Hop& hop) {
  __shared__ Tile tile;
  __shared__ i64 firsts[THREADS], spare[SCANNED ? THREADS : 1];
  const Span mine = share_of(hop.targets);
  i64 total, done = blocks_before(hop.scratch.sums, total);
  if (thread_number() == 0) *hop.drawn.size = total;
  if (total > hop.drawn.capacity) return;

  for (i64 first = mine.start; first < mine.stop; first += THREADS, done += total) {
    // A thread a target, to find where its edges go.
    const i64 i = first + threadIdx.x, degree = tile.load(hop, i, mine.stop);
    const int count = min(mine.stop - first, i64(THREADS));
    const i64 takes = !SCANNED ? taken(hop.rule, degree) : i < mine.stop ? hop.scratch.takes[i] : 0;
    if constexpr (SCANNED) tile.decide_scan<FILTERS>(hop, i);
    firsts[threadIdx.x] = Block::sum_before(takes, total);
    if (done + total > hop.drawn.capacity) return;  // someone has written to the offsets
    __syncthreads();

    if constexpr (SCANNED)
      tile.for_each<FILTERS>(hop, first, count, [&](auto group, int t, const Target& target) {
        using G = decltype(group);
        i64 *places = hop.drawn.ids + done + firsts[t], *own = spare + threadIdx.x - G::lane();
        const i64 wanted = hop.scratch.takes[first + t];
        if (!wanted) return;
        if (!FEW && hop.rule.replace && hop.rule.fanout > 0) draw_again_and_again<G>(target, wanted, places, own);
        else draw_distinct<G, FEW>(target, wanted, places, (u32*)own);
      });

    // A thread an edge.
    for (i64 edge = threadIdx.x; edge < total; edge += THREADS) {
      const int t = last_up_to(firsts, count, edge);
      const bool scanned = SCANNED && (FILTERS != TIMES_AND_LINKS || tile.scanned[t]);
      const i64 j = scanned ? min(u64(hop.drawn.ids[done + edge] - tile.starts[t]), u64(tile.degrees[t] - 1))
                            : uniform_draw(hop.rule, tile.streams[t], edge - firsts[t], tile.degrees[t]);
      link(hop, done + edge, first + t, tile.starts[t] + j);
    }
    __syncthreads();
  }
}

KERNEL draw(GIVEN Hop hop) { draw_share<false>(hop); }
KERNEL draw_scanned(GIVEN Hop hop) { draw_share<true>(hop); }
// For 1 to 32 distinct edges. Apart, it needs half the registers.
extern "C" __global__ __launch_bounds__(THREADS, 4) void draw_few_weighted(GIVEN Hop hop) { draw_share<true, true, NO_FILTERS>(hop); }
extern "C" __global__ __launch_bounds__(THREADS, 4) void draw_few_timed(GIVEN Hop hop) { draw_share<true, true, TIMES>(hop); }
KERNEL draw_few_excluding(GIVEN Hop hop) { draw_share<true, true>(hop); }

__device__ __forceinline__ Span share_of(const Drawn& drawn) {
  const i64 count = count_in(drawn.size);
  return share_of(0, count <= drawn.capacity ? count : 0);
}

// Counts the edges that are the first to name their source.
KERNEL tally(GIVEN Nodes nodes, GIVEN Drawn drawn, GIVEN Scratch scratch) {
  const Span mine = share_of(drawn);
  i64 sum = 0;
#pragma unroll 4
  for (u32 edge = mine.start + threadIdx.x; edge < mine.stop; edge += THREADS)
    sum += nodes.marks[drawn.slots[edge]] == (UNNUMBERED | edge);
  sum = Block::sum(sum);
  if (threadIdx.x == 0) scratch.sums[blockIdx.x] = sum;
}

// Appends those sources, in the order of their edges.
KERNEL number(GIVEN Nodes nodes, GIVEN Drawn drawn, GIVEN Scratch scratch) {
  constexpr int EACH = 4;
  const Span mine = share_of(drawn);
  i64 every;
  u32 done = count_in(drawn.before) + blocks_before(scratch.sums, every), total;
  if (thread_number() == 0) *drawn.after = count_in(drawn.before) + every;
  for (i64 first = mine.start; first < mine.stop; first += EACH * THREADS, done += total) {
    u32 slots[EACH], fresh = 0;
#pragma unroll
    for (int k = 0; k < EACH; k++)
      if (const u32 edge = first + EACH * threadIdx.x + k; edge < mine.stop)
        fresh |= (nodes.marks[slots[k] = drawn.slots[edge]] == (UNNUMBERED | edge)) << k;
    u32 at = done + Block::sum_before(u32(__popc(fresh)), total);
#pragma unroll
    for (int k = 0; k < EACH; k++) {
      if (!(fresh >> k & 1)) continue;
      u64 key = nodes.keys ? nodes.keys[slots[k]] : slots[k];
      if (nodes.batch) {
        const u64 batch = nodes.batch[at] = nodes.span ? key / nodes.span : 0;
        key -= batch * nodes.span;
      }
      nodes.ids[at] = key;
      nodes.marks[slots[k]] = at++;
    }
  }
}

KERNEL report(i64 count, const i64* cells, i64* out) {
  for (int i = threadIdx.x; i < count; i += THREADS) out[i] = cells[i];
}

// Lays the pieces end to end, as 64-bit numbers.
KERNEL hand_over(i64 count, const Piece* pieces, i64* __restrict__ out) {
  const i64 step = i64(gridDim.x) * THREADS;
  for (int p = 0; p < count; p++) {
    const Piece piece = pieces[p];
    const i64 size = count_in(piece.size);
    const u32* narrow = (const u32*)piece.items;
#pragma unroll 4
    for (i64 i = thread_number(); i < size; i += step)
      out[i] = piece.width == 8 ? __ldg((const i64*)piece.items + i)
               : piece.marks    ? __ldg(piece.marks + __ldg(narrow + i))
                                : __ldg(narrow + i);
    out += size;
  }
}

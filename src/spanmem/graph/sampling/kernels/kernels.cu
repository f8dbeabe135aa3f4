// The kernels of neighbour sampling. load_seeds starts a sample, and pack_output ends it. Between them, each hop
// runs four kernels for each edge type:
//   1. count_*           finds how many edges each target gets, and leaves a sum for each block;
//   2. draw_*            draws them, and marks each source in the node table with the first edge that leads from it;
//   3. count_new_nodes   counts the edges whose marks won;
//   4. number_new_nodes  appends their sources to the nodes, in the order of the edges.
//
// Counts stay on the device, so the host never waits between kernels. Three terms are used throughout:
//   cell       a word in which one kernel leaves a count or a fault for the next (see the top of structs.py);
//   mark       a node's entry in the node table: its index in the sample, or until it has one, UNNUMBERED plus the
//              index of the first drawn edge that leads from it (see `NodeTable` in structs.py);
//   full scan  reading every edge of a target, as weights, times and excluded links require (see full_scan.cuh).
#include "full_scan.cuh"

constexpr u32 UNNUMBERED = 0x80000000u;
constexpr u64 NO_KEY = ~0ull, BATCH_SEED_STEP = 0x2545F4914F6CDD1Dull;
constexpr i64 MAX_DEGREE_FOR_A_WARP = 2048, MAX_FULL_SCAN_DEGREE = 0xFFFFFFFFll;

// What may rule an edge out, besides its weight. Each takes registers, so draws without it have their own kernels.
enum Filters { NO_FILTERS, TIMES, TIMES_AND_LINKS };

#define KERNEL extern "C" __global__ __launch_bounds__(THREADS) void
#define PARAM const __grid_constant__

// Puts a mark on a node unless it has a lower one, and returns its slot.
__device__ __forceinline__ u32 claim(const NodeTable& nodes, i64 batch, i64 node, u32 mark) {
  u64 slot = node;
  if (nodes.keys) {
    const u64 key = batch * nodes.id_bound + node;
    for (slot = __umul64hi(fold(0, key), nodes.num_slots);; slot = slot + 1 < nodes.num_slots ? slot + 1 : 0) {
      const u64 found = atomicCAS(nodes.keys + slot, NO_KEY, key);
      if (found == NO_KEY || found == key) break;
    }
  }
  atomicMin(nodes.marks + slot, mark);
  return slot;
}

__device__ __forceinline__ i64 seed_at(const SeedArray& seeds, i64 i) {
  return seeds.width == 8 ? ((const i64*)seeds.ids)[i] : ((const int*)seeds.ids)[i];
}

// Makes the seeds of one type the first of its nodes, and checks them. A thread takes a seed.
KERNEL load_seeds(i64 count, PARAM SeedArray seeds, PARAM NodeTable nodes, PARAM SeedOutputs outputs) {
  const i64 i = thread_number();
  if (i >= count) return;
  if (i == 0) {
    *outputs.size = count;
    *outputs.rng_seed = seeds.rng_seed;
  }
  const i64 node = seed_at(seeds, i);
  nodes.ids[i] = node;
  const i64 batch = nodes.batch ? seeds.first + i : 0;
  if (nodes.batch) nodes.batch[i] = batch;
  if (outputs.seed_times) {
    const i64 seed_time = seeds.times[i];
    outputs.seed_times[batch] = seed_time;
    if (outputs.float_seed_times && isnan(__longlong_as_double(seed_time))) outputs.faults[BAD_SEED_TIME] = i;
  }
  if (u64(node) < nodes.id_bound) claim(nodes, batch, node, i);
  else outputs.faults[BAD_SEED] = i;
}

// Replaces steps 1 and 2 where the sources are known already, as for append_unique.
KERNEL insert_sources(i64 count, PARAM SeedArray sources, PARAM NodeTable nodes, PARAM DrawnEdges drawn,
                      PARAM HopScratch scratch) {
  const i64 i = thread_number();
  if (i >= count) return;
  if (i == 0) *drawn.size = count;
  i64 node = seed_at(sources, i);
  if (u64(node) >= nodes.id_bound) {
    node = 0;
    scratch.faults[BAD_NEIGHBOUR] = i;
  }
  drawn.slots[i] = claim(nodes, 0, node, UNNUMBERED | i);
}

// Returns the positions of the edges into target i, or none if its offsets are wrong.
__device__ __forceinline__ IndexRange edge_range(const Hop& hop, i64 i, i64 node) {
  const CsrEdges& edges = hop.edges;
  if (u64(node) >= edges.num_targets) return {};
  const IndexRange range =
      edges.offsets ? IndexRange{.start = edges.offsets.integer(node), .stop = edges.offsets.integer(node + 1)}
                    : IndexRange{.start = hop.targets.edge_ranges[2 * i], .stop = hop.targets.edge_ranges[2 * i + 1]};
  if (0 <= range.start && range.start <= range.stop && range.stop <= edges.num_edges) return range;
  hop.scratch.faults[BAD_OFFSETS] = node;
  return {};
}

// The targets that a block is working on, one for each thread, in shared memory.
struct TargetTile {
  i64 starts[THREADS], degrees[THREADS];
  u64 rng_keys[THREADS];
  bool full_scan[THREADS];

  // Loads this thread's target, and returns its degree.
  __device__ i64 load(const Hop& hop, i64 i, i64 stop) {
    const HopTargets& targets = hop.targets;
    IndexRange range = {};
    if (i < stop) {
      const i64 node = targets.ids[i];
      range = edge_range(hop, i, node);
      const u64 seed =
          targets.rng_seeds[i * targets.rng_seed_stride] + (targets.batch ? targets.batch[i] * BATCH_SEED_STEP : 0);
      rng_keys[threadIdx.x] = fold(fold(seed, hop.rule.salt), node);
    }
    starts[threadIdx.x] = range.start;
    degrees[threadIdx.x] = range.size();
    return range.size();
  }

  // Notes whether this thread's target needs a full scan: it does if it has weights, times or excluded links.
  // Kernels that make full needs_full_scan call this after `load`.
  template <Filters FILTERS>
  __device__ bool decide_full_scan(const Hop& hop, i64 i) {
    bool needs_full_scan = degrees[threadIdx.x] > 0;
    if (FILTERS == TIMES_AND_LINKS && needs_full_scan && !hop.edges.weights && !hop.edges.times)
      needs_full_scan = excluded_sources(hop, i).count > 0;
    full_scan[threadIdx.x] = needs_full_scan;
    return needs_full_scan;
  }

  // Calls visit(group, t, target) for each target of a full scan: by a warp, or if it has many edges by the block.
  template <Filters FILTERS, typename Visit>
  __device__ void for_each(const Hop& hop, i64 first, int count, Visit visit) const {
    const auto target = [&](int t) {
      const HopTargets& targets = hop.targets;
      const bool has_times = FILTERS != NO_FILTERS && hop.edges.times;
      const i64 seed_time = has_times ? targets.seed_times[targets.batch ? targets.batch[first + t] : first + t] : 0;
      const bool float_seed_time =
          targets.float_seed_times ? targets.float_seed_times[first + t] : hop.rule.float_seed_times;
      const ExcludedSources excluded =
          FILTERS == TIMES_AND_LINKS ? excluded_sources(hop, first + t) : ExcludedSources{};
      return TargetEdges{.hop = hop,
                         .node = targets.ids + first + t,
                         .start = starts[t],
                         .degree = degrees[t],
                         .seed_time = seed_time,
                         .rng_key = rng_keys[t],
                         .has_times = has_times,
                         .float_seed_time = float_seed_time,
                         .excluded = excluded};
    };
    __syncthreads();
    for (int t = threadIdx.x / 32; t < count; t += WARPS)
      if (full_scan[t] && degrees[t] <= MAX_DEGREE_FOR_A_WARP) visit(Warp(), t, target(t));
    if (__syncthreads_or(full_scan[threadIdx.x] && degrees[threadIdx.x] > MAX_DEGREE_FOR_A_WARP))
      for (int t = 0; t < count; t++)
        if (full_scan[t] && degrees[t] > MAX_DEGREE_FOR_A_WARP) visit(Block(), t, target(t));
    __syncthreads();
  }
};

__device__ __forceinline__ IndexRange block_share(const HopTargets& targets) {
  return block_share(read_count(targets.start), read_count(targets.stop));
}

KERNEL count_uniform(PARAM Hop hop) {
  const IndexRange mine = block_share(hop.targets);
  i64 sum = 0;
  for (i64 i = mine.start + threadIdx.x; i < mine.stop; i += THREADS)
    sum += draw_count(hop.rule, edge_range(hop, i, hop.targets.ids[i]).size());
  sum = Block::sum(sum);
  if (threadIdx.x == 0) hop.scratch.block_sums[blockIdx.x] = sum;
}

// Counts the draws of this block's targets by full needs_full_scan, and keeps each count for the drawing kernel.
template <Filters FILTERS>
__device__ __forceinline__ void count_block_share(const Hop& hop) {
  __shared__ TargetTile tile;
  const IndexRange mine = block_share(hop.targets);
  i64 sum = 0;
  for (i64 first = mine.start; first < mine.stop; first += THREADS) {
    const i64 i = first + threadIdx.x;
    const i64 degree = tile.load(hop, i, mine.stop);
    if (degree > MAX_FULL_SCAN_DEGREE) {
      tile.degrees[threadIdx.x] = 0;
      hop.scratch.faults[BAD_DEGREE] = hop.targets.ids[i];
    }
    const bool needs_full_scan = tile.decide_full_scan<FILTERS>(hop, i);
    if (i < mine.stop) {
      const u32 draws = needs_full_scan ? 0 : draw_count(hop.rule, tile.degrees[threadIdx.x]);
      hop.scratch.draw_counts[i] = draws;
      sum += draws;
    }
    tile.for_each<FILTERS>(hop, first, min(mine.stop - first, i64(THREADS)),
                           [&](auto group, int t, const TargetEdges& target) {
                             const u32 draws = count_drawn<decltype(group)>(target);
                             if (group.lane() == 0) {
                               hop.scratch.draw_counts[first + t] = draws;
                               sum += draws;
                             }
                           });
  }
  sum = Block::sum(sum);
  if (threadIdx.x == 0) hop.scratch.block_sums[blockIdx.x] = sum;
}

KERNEL count_weighted(PARAM Hop hop) { count_block_share<NO_FILTERS>(hop); }
KERNEL count_timed(PARAM Hop hop) { count_block_share<TIMES>(hop); }
KERNEL count_excluding(PARAM Hop hop) { count_block_share<TIMES_AND_LINKS>(hop); }

// Writes the hop's edge number `edge`, which is the one at `position` and leads into target i, and marks its source.
__device__ __forceinline__ void emit_edge(const Hop& hop, i64 edge, i64 i, i64 position) {
  const CsrEdges& edges = hop.edges;
  hop.drawn.cols[edge] = i;
  i64 node = hop.nodes.marks ? edges.neighbours.integer(position) : 0;
  if (hop.drawn.edge_ids) hop.drawn.edge_ids[edge] = edges.edge_ids ? edges.edge_ids.integer(position) : position;
  if (!hop.nodes.marks) return;
  if (u64(node) >= edges.num_sources) {
    node = 0;
    hop.scratch.faults[BAD_NEIGHBOUR] = hop.targets.ids[i];
  }
  hop.drawn.slots[edge] = claim(hop.nodes, hop.nodes.batch ? hop.targets.batch[i] : 0, node, UNNUMBERED | edge);
}

// Draws the edges of this block's targets. If the hop's edges do not fit, it writes only their number.
// Without READS_EVERY_EDGE the draws are uniform, and only the edges that are drawn are read.
template <bool READS_EVERY_EDGE, bool FEW = false, Filters FILTERS = READS_EVERY_EDGE ? TIMES_AND_LINKS : NO_FILTERS>
__device__ __forceinline__ void draw_block_share(const Hop& hop) {
  __shared__ TargetTile tile;
  __shared__ i64 firsts[THREADS], spare[READS_EVERY_EDGE ? THREADS : 1];
  const IndexRange mine = block_share(hop.targets);
  i64 total;
  i64 done = blocks_before(hop.scratch.block_sums, total);
  if (thread_number() == 0) *hop.drawn.size = total;
  if (total > hop.drawn.capacity) return;

  for (i64 first = mine.start; first < mine.stop; first += THREADS, done += total) {
    // Each thread takes a target, and finds where its edges go.
    const i64 i = first + threadIdx.x;
    const i64 degree = tile.load(hop, i, mine.stop);
    const int count = min(mine.stop - first, i64(THREADS));
    const i64 draws =
        !READS_EVERY_EDGE ? draw_count(hop.rule, degree) : i < mine.stop ? hop.scratch.draw_counts[i] : 0;
    if constexpr (READS_EVERY_EDGE) tile.decide_full_scan<FILTERS>(hop, i);
    firsts[threadIdx.x] = Block::sum_before(draws, total);
    if (done + total > hop.drawn.capacity) return;  // someone has written to the offsets
    __syncthreads();

    if constexpr (READS_EVERY_EDGE)
      tile.for_each<FILTERS>(hop, first, count, [&](auto group, int t, const TargetEdges& target) {
        using G = decltype(group);
        i64* positions = hop.drawn.edge_ids + done + firsts[t];
        i64* own = spare + threadIdx.x - G::lane();
        const i64 wanted = hop.scratch.draw_counts[first + t];
        if (!wanted) return;
        if (!FEW && hop.rule.replace && hop.rule.fanout > 0) draw_with_replacement<G>(target, wanted, positions, own);
        else draw_distinct<G, FEW>(target, wanted, positions, (u32*)own);
      });

    // Each thread takes an edge.
    for (i64 edge = threadIdx.x; edge < total; edge += THREADS) {
      const int t = last_up_to(firsts, count, edge);
      const bool is_drawn = READS_EVERY_EDGE && (FILTERS != TIMES_AND_LINKS || tile.full_scan[t]);
      const i64 j = is_drawn ? min(u64(hop.drawn.edge_ids[done + edge] - tile.starts[t]), u64(tile.degrees[t] - 1))
                             : uniform_draw(hop.rule, tile.rng_keys[t], edge - firsts[t], tile.degrees[t]);
      emit_edge(hop, done + edge, first + t, tile.starts[t] + j);
    }
    __syncthreads();
  }
}

KERNEL draw_uniform(PARAM Hop hop) { draw_block_share<false>(hop); }
KERNEL draw_full_scan(PARAM Hop hop) { draw_block_share<true>(hop); }
// These draw 1 to 32 distinct edges for each target. As kernels of their own, they need half the registers.
extern "C" __global__ __launch_bounds__(THREADS, 4) void draw_few_weighted(PARAM Hop hop) {
  draw_block_share<true, true, NO_FILTERS>(hop);
}
extern "C" __global__ __launch_bounds__(THREADS, 4) void draw_few_timed(PARAM Hop hop) {
  draw_block_share<true, true, TIMES>(hop);
}
KERNEL draw_few_excluding(PARAM Hop hop) { draw_block_share<true, true>(hop); }

__device__ __forceinline__ IndexRange block_share(const DrawnEdges& drawn) {
  const i64 count = read_count(drawn.size);
  return block_share(0, count <= drawn.capacity ? count : 0);
}

// Counts the edges that are the first to lead from a node that is not yet in the sample.
KERNEL count_new_nodes(PARAM NodeTable nodes, PARAM DrawnEdges drawn, PARAM HopScratch scratch) {
  const IndexRange mine = block_share(drawn);
  i64 sum = 0;
#pragma unroll 4
  for (u32 edge = mine.start + threadIdx.x; edge < mine.stop; edge += THREADS)
    sum += nodes.marks[drawn.slots[edge]] == (UNNUMBERED | edge);
  sum = Block::sum(sum);
  if (threadIdx.x == 0) scratch.block_sums[blockIdx.x] = sum;
}

// Appends those edges' sources to the nodes, in the order of the edges, and replaces each mark by the node's index.
KERNEL number_new_nodes(PARAM NodeTable nodes, PARAM DrawnEdges drawn, PARAM HopScratch scratch) {
  constexpr int EACH = 4;
  const IndexRange mine = block_share(drawn);
  i64 every;
  u32 done = read_count(drawn.nodes_before) + blocks_before(scratch.block_sums, every);
  u32 total;
  if (thread_number() == 0) *drawn.nodes_after = read_count(drawn.nodes_before) + every;
  for (i64 first = mine.start; first < mine.stop; first += EACH * THREADS, done += total) {
    u32 slots[EACH], fresh = 0;
#pragma unroll
    for (int k = 0; k < EACH; k++) {
      const u32 edge = first + EACH * threadIdx.x + k;
      if (edge < mine.stop) {
        slots[k] = drawn.slots[edge];
        const bool is_first_edge = nodes.marks[slots[k]] == (UNNUMBERED | edge);
        fresh |= is_first_edge << k;
      }
    }
    u32 at = done + Block::sum_before(u32(__popc(fresh)), total);
#pragma unroll
    for (int k = 0; k < EACH; k++) {
      if (!(fresh >> k & 1)) continue;
      u64 key = nodes.keys ? nodes.keys[slots[k]] : slots[k];
      if (nodes.batch) {
        const u32 batch = nodes.id_bound ? key / nodes.id_bound : 0;
        nodes.batch[at] = batch;
        key -= batch * nodes.id_bound;
      }
      nodes.ids[at] = key;
      nodes.marks[slots[k]] = at++;
    }
  }
}

// Copies the cells to pinned host memory, as the last node of a sample's CUDA graph.
KERNEL copy_cells(i64 count, const i64* cells, i64* out) {
  for (int i = threadIdx.x; i < count; i += THREADS) out[i] = cells[i];
}

// Lays the segments end to end, as 64-bit numbers.
KERNEL pack_output(i64 count, const OutputSegment* segments, i64* __restrict__ out) {
  const i64 step = i64(gridDim.x) * THREADS;
  for (int p = 0; p < count; p++) {
    const OutputSegment segment = segments[p];
    const i64 size = read_count(segment.size);
    const u32* narrow = (const u32*)segment.items;
#pragma unroll 4
    for (i64 i = thread_number(); i < size; i += step)
      out[i] = segment.width == 8 ? __ldg((const i64*)segment.items + i)
               : segment.marks    ? __ldg(segment.marks + __ldg(narrow + i))
                                : __ldg(narrow + i);
    out += size;
  }
}

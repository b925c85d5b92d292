// Which queries read which keys together: worked out once per step, used by every layer.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "attention/tiles.h"
#include "matmul/product.h"

namespace kvfork {

// A query's softmax starts afresh in each span of keys, and the spans merge in position order.
constexpr int kSpanTiles = kMaxSegments, kSpan = kSpanTiles * kTile;
constexpr int kMaxTeamQueries = 96;  // Their scores and results fit the second cache level.

// Rows are sorted by their runs into *places*, which makes the holders of any block neighbours, at
// every depth of a fork tree.
class Plan {
 public:
  struct Place {
    BlockTable table;
    int first_key, end_key;  // The keys that it attends to.
    int shared_tiles;        // With the place before it.
    int row;
  };

  // Tiles that some neighbouring places all hold, and read as one matrix product.
  struct Run {
    int first_place, end_place, first_tile, end_key;
    int earliest;  // The place whose window begins first, and so holds all that the others read.
  };

  // A task: one span of keys, for a team of neighbouring places.
  struct Piece {
    int first_place, end_place, span, first_run, end_run;
    int partial;                       // Where in its round's partial results its places start.
    int first_of_team, spans_of_team;  // The team's pieces in that round.
  };

  // Some places' pieces within a round, to be merged.
  struct Merge {
    int first_place, end_place, first_piece, end_piece;
  };

  // Pieces that run side by side. Rounds bound the memory that partial results take.
  struct Round {
    int first_piece, end_piece, first_merge, end_merge, partials;
  };

  // `rows` are the batch's rows that attend; a window of 0 is no window.
  Plan(const Batch& batch, const std::vector<int>& rows, Kind kind, int window, int group,
       int kv_heads, int threads) {
    sort_places(batch, rows, kind, window);
    // Teams shrink until every thread has work. No result depends on who is in a team.
    int team = std::max(1, kMaxTeamQueries / group);
    const auto wanted = [&] { return team * group > 12 && threads > 1 ? 2 * threads : threads; };
    while (cut_pieces(team) * kv_heads < wanted() && team > 1) team /= 2;
    for (Piece& piece : pieces) find_runs(piece);
    cut_rounds(std::max(1024 / (group * kv_heads), team) * 4 * threads);
  }

  std::vector<Place> places;
  std::vector<int> place_of;  // By index into `rows`.
  std::vector<Run> runs;
  std::vector<Piece> pieces;
  std::vector<Merge> merges;
  std::vector<Round> rounds;

 private:
  void sort_places(const Batch& batch, const std::vector<int>& rows, Kind kind, int window) {
    const auto chunk_of = [&](int i) { return &batch.chunks[batch.rows[rows[i]].chunk]; };
    std::vector<int> order(rows.size());
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](int i, int j) {
      const Chunk *a = chunk_of(i), *b = chunk_of(j);
      return a != b && a->runs < b->runs;
    });
    place_of.resize(rows.size());
    const Chunk* previous = nullptr;
    for (int i : order) {
      const Chunk* chunk = chunk_of(i);
      const int end = batch.rows[rows[i]].position + 1;
      int shared = chunk == previous ? ceil_div(end, kTile) : 0;
      if (previous && chunk != previous) {
        const auto &own = chunk->runs, &other = previous->runs;
        const auto differs =
            std::mismatch(own.begin(), own.end(), other.begin(), other.end()).first;
        const int blocks = differs == own.end() ? chunk->blocks() : differs->start;
        shared = blocks * batch.cache.block_size / kTile;
      }
      place_of[i] = int(places.size());
      const int first = window ? std::max(0, end - window) : 0;
      places.push_back({batch.table(kind, *chunk), first, end, shared, i});
      previous = chunk;
    }
  }

  int cut_pieces(int team) {
    pieces.clear();
    const int count = int(places.size());
    for (int first = 0, end; first < count; first = end) {
      for (end = first + 1; end < count && places[end].shared_tiles;) end++;
      const int size = ceil_div(end - first, ceil_div(end - first, team));
      for (int from = first; from < end; from += size) {
        const int to = std::min(end, from + size);
        int low = places[from].first_key, high = 0;
        for (int p = from; p < to; p++) {
          low = std::min(low, places[p].first_key);
          high = std::max(high, places[p].end_key);
        }
        for (int span = low / kSpan; span * kSpan < high; span++)
          pieces.push_back({from, to, span, 0, 0, 0, 0, 0});
      }
    }
    return int(pieces.size());
  }

  // A place's runs come out in the order of their keys.
  void find_runs(Piece& piece) {
    piece.first_run = int(runs.size());
    std::vector<int> latest(piece.end_place - piece.first_place);  // One past a place's last run.
    for (int tile = piece.span * kSpanTiles; tile < (piece.span + 1) * kSpanTiles; tile++) {
      const int low = tile * kTile, high = low + kTile;
      const auto reads = [&](int p) {
        return places[p].first_key < high && places[p].end_key > low;
      };
      for (int first = piece.first_place, end; first < piece.end_place; first = end) {
        end = first + 1;
        if (!reads(first)) continue;
        int end_key = places[first].end_key, earliest = first;
        for (; end < piece.end_place && reads(end) && places[end].shared_tiles > tile; end++) {
          end_key = std::max(end_key, places[end].end_key);
          if (places[end].first_key < places[earliest].first_key) earliest = end;
        }
        end_key = std::min(end_key, high);
        int& last = latest[first - piece.first_place];
        if (last && runs[last - 1].end_place == end && runs[last - 1].end_key == low) {
          runs[last - 1].end_key = end_key;
        } else {
          runs.push_back({first, end, tile, end_key, earliest});
          last = int(runs.size());
        }
      }
    }
    piece.end_run = int(runs.size());
  }

  void cut_rounds(int most_partials) {
    constexpr int kMergePlaces = 4;
    const int count = int(pieces.size());
    for (int first = 0, end; first < count; first = end) {
      int partials = 0;
      for (end = first; end < count && partials < most_partials; end++) {
        pieces[end].partial = partials;
        partials += pieces[end].end_place - pieces[end].first_place;
      }
      const int first_merge = int(merges.size());
      for (int from = first, to; from < end; from = to) {
        const Piece& team = pieces[from];
        for (to = from; to < end && pieces[to].first_place == team.first_place;) to++;
        for (int i = from; i < to; i++) {
          pieces[i].first_of_team = from;
          pieces[i].spans_of_team = to - from;
        }
        for (int p = team.first_place; p < team.end_place; p += kMergePlaces)
          merges.push_back({p, std::min(team.end_place, p + kMergePlaces), from, to});
      }
      rounds.push_back({first, end, first_merge, int(merges.size()), partials});
    }
  }
};

}  // namespace kvfork

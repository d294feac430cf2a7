// Combine. A token's owner adds up its rows, and gets each by one of two ways:
//
//   lent     it reads the row where it lies: in its own input, or in a peer's heap
//   pushed   the peer writes it into a cell of the owner's window: in the send step if the owner's
//            batch is small, and otherwise in rounds
//
// In a grouped (`fast`) sum only one row may cross from each rank, so a peer that holds several of
// a token's rows adds them and pushes the partial sum, even if its input is in the heap. Whoever
// computes a partial sum does the same arithmetic, so the way never changes a bit.
#pragma once

#include "engine/schedule/rounds.h"

namespace ferry {

template <class Team>
class Combine {
 public:
  FERRY_SHARED Combine(Team& team, const Context& context, const CombineCall& call)
      : scratch_(Carver(team.scratch()), call),
        op_(team, context, *scratch_.common, scratch_.headers),
        team_(team),
        context_(context),
        call_(call),
        plan_(call.plan),
        fixed_(*scratch_.fixed),
        me_(context.rank) {}

  FERRY_SHARED void run() const {
    // The barrier of the first wait covers these.
    team_.spread(sizeof(PlanHead) / sizeof(int32_t), [&](int i) {
      reinterpret_cast<int32_t*>(&fixed_.head)[i] = reinterpret_cast<int32_t*>(plan_.sent)[i];
    });
    team_.spread(op_.has(kReceive) ? plan_.bins() : 0,
                 [&](int bin) { scratch_.base[bin] = plan_.base()[bin]; });
    if (op_.has(kSend)) {
      if (op_.begin()) send();
      op_.post(call_.row_bytes);
    }
    if (!op_.has(kReceive)) return;
    if (op_.agree([] {})) receive();
    if (op_.last_to_receive(call_.row_bytes)) finish();
  }

 private:
  [[nodiscard]] FERRY_SHARED bool small(int owner) const {
    return fixed_.head.tokens[owner] <= call_.small_tokens;
  }
  [[nodiscard]] FERRY_SHARED int64_t cell() const { return cell_bytes(call_.row_bytes, 0); }
  // A token has a cell for each slot, or for each rank where those are fewer.
  [[nodiscard]] FERRY_SHARED std::byte* cell_of(std::byte* cells, int token, int rank,
                                                int slot) const {
    const int index = call_.cells < plan_.topk ? rank : slot;
    return cells + (int64_t{token} * call_.cells + index) * cell();
  }

  // ---- The send step ----

  FERRY_SHARED void send() const {
    const int64_t stamp = fixed_.head.stamp;
    if (team_.index() == team_.count() - 1) {
      op_.write_header(call_.header, [&](Header& header) {
        header.shape.field[Shape::kPlan] = stamp;
        if (stamp == 0) header.fault = {Fault::kDeadPlan, me_, {}};
      });
    }
    if (stamp == 0 || !call_.pushes(call_.header)) return;
    const Spans<Team> arrivals(op_, [&](int p) {
      fixed_.cells[p] = op_.window(p);
      fixed_.first_token[p] = fixed_.taken[p] = 0;
      fixed_.end_token[p] = fixed_.head.tokens[p];
      const int first = fixed_.head.first_arrival[p];
      return Span{first, p != me_ && small(p) ? fixed_.head.first_arrival[p + 1] - first : 0};
    });
    push(arrivals, my_part(arrivals.total()));
  }

  // ---- The receive step ----

  FERRY_SHARED void receive() const {
    team_.each(plan_.ranks, [&](int p) { borrow(p); });
    int most_bulk_tokens = 0;
    bool any_pushes = false;
    for (int p = 0; p < plan_.ranks; ++p) {
      if (!small(p)) most_bulk_tokens = std::max(most_bulk_tokens, fixed_.head.tokens[p]);
      any_pushes = any_pushes || call_.pushes(op_.headers[p]);
    }
    const bool in_rounds = most_bulk_tokens > 0 && any_pushes && plan_.ranks > 1;
    if (small(me_) || !in_rounds) add(my_part(plan_.tokens), op_.window(me_), 0);
    if (in_rounds) receive_in_rounds(most_bulk_tokens);
  }

  FERRY_SHARED void borrow(int p) const {
    fixed_.input[p] = p == me_ ? call_.x : CombineCall::Rows{nullptr, 0};
    const HeapRows lent = op_.headers[p].lent;
    if (p == me_ || lent.offset < 0) return;
    const auto heap = op_.state().heap[p];
    const bool sound = lent.rows > 0 && lent.rows <= kMaxRows && lent.pitch >= 0 &&
                       lent.pitch <= INT32_MAX &&
                       ((lent.offset | lent.pitch) & (dtype_bytes(call_.dtype) - 1)) == 0 &&
                       lent.offset <= heap.bytes - call_.row_bytes - (lent.rows - 1) * lent.pitch;
    if (sound) {
      fixed_.input[p] = {heap.data + lent.offset, lent.pitch};
    } else {
      op_.fail({Fault::kOutOfBounds, p, {lent.offset, heap.bytes}});
    }
  }

  FERRY_SHARED void receive_in_rounds(int most_tokens) const {
    const Rounds rounds(context_.window.share_bytes, call_.cells * cell(), context_.lanes,
                        kTableEntries / (plan_.topk + 2), most_tokens);
    const int lane = team_.index();
    if (lane >= rounds.lanes) return;
    const auto tile = [&](int p, int round) {
      return rounds.span(small(p) ? 0 : fixed_.head.tokens[p], lane, round);
    };
    team_.each(plan_.ranks, [&](int p) {
      fixed_.cursor[p] = first_arrival_from(p, tile(p, 0).begin);
      fixed_.taken[p] = 0;
    });
    run_rounds(
        op_, rounds,
        [&](int round) {
          if (!call_.pushes(call_.header)) return;
          // A tile's tokens are among the next arrivals, as many as it has tokens.
          const Spans<Team> arrivals(op_, [&](int p) {
            const Span tokens = tile(p, round);
            fixed_.cells[p] = op_.window(p) + rounds.offset(lane, round);
            fixed_.first_token[p] = tokens.begin;
            fixed_.end_token[p] = tokens.begin + tokens.count;
            fixed_.cursor[p] += fixed_.taken[p];
            fixed_.taken[p] = 0;
            const int left = fixed_.head.first_arrival[p + 1] - fixed_.cursor[p];
            return Span{fixed_.cursor[p], p == me_ ? 0 : std::min(left, tokens.count)};
          });
          push(arrivals, {{0, arrivals.total()}, {0, call_.row_bytes}});
        },
        [&](int round) {
          const Span tokens = tile(me_, round);
          add({tokens, {0, call_.row_bytes}}, op_.window(me_) + rounds.offset(lane, round),
              tokens.begin);
        });
  }

  [[nodiscard]] FERRY_SHARED int first_arrival_from(int owner, int token) const {
    int low = fixed_.head.first_arrival[owner];
    int high = std::min(fixed_.head.first_arrival[owner + 1], low + token);
    while (low < high) {
      const int middle = low + (high - low) / 2;
      if (plan_.arrivals()[middle].token < token) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }

  // ---- Tables ----

  struct Part {
    Span rows;
    Span bytes;  // Of each row.
  };

  // This team's share of `rows` rows. Where teams outnumber rows, they split each row too.
  [[nodiscard]] FERRY_SHARED Part my_part(int rows) const {
    if (rows == 0 || 2 * rows > team_.count()) {
      return {share(rows, team_.count(), team_.index()), {0, call_.row_bytes}};
    }
    const int slices = team_.count() / rows;
    const int row = team_.index() / slices;
    const Span units =
        share(ceil_div(call_.row_bytes, int{kColumnUnit}), slices, team_.index() - row * slices);
    const int begin = units.begin * kColumnUnit;
    return {{row, row < rows && units.count > 0 ? 1 : 0},
            {begin, std::min(units.count * kColumnUnit, call_.row_bytes - begin)}};
  }

  FERRY_SHARED void gather(int jobs, int fanin, Span bytes, bool streaming) const {
    team_.gather({fixed_.terms, fixed_.to, jobs, fanin, call_.dtype, bytes.begin,
                  bytes.begin + bytes.count, streaming});
  }

  // The experts' side: writes rows, or their partial sums, into their owners' cells.
  FERRY_SHARED void push(const Spans<Team>& arrivals, Part part) const {
    const int width = plan_.width();
    const bool lending = call_.header.lent.offset >= 0;
    in_pieces(part.rows, kTableEntries / width, [&](Span piece) {
      team_.each(piece.count * width, [&](int i) {
        const int job = i / width;
        const int index = i - job * width;
        const auto item = arrivals[piece.begin + job];
        const int owner = item.peer;
        const Arrival arrival = plan_.arrivals()[item.index];
        const Member member = plan_.members(item.index)[index];
        const bool due =
            arrival.token >= fixed_.first_token[owner] && arrival.token < fixed_.end_token[owner];
        if (due && index == 0) team_.add(&fixed_.taken[owner], 1);
        const bool pushed = due && index < arrival.members && !(lending && arrival.members == 1);

        // Unless the sum is grouped, each row goes alone and as it is: its owner weights it.
        fixed_.terms[i] = {pushed ? call_.x.data + member.row * call_.x.pitch : nullptr,
                           call_.grouped && call_.weighted ? member.weight : 1.0F, Term::kOuter};
        if (call_.grouped && index != 0) return;
        const int token = arrival.token - fixed_.first_token[owner];
        fixed_.to[call_.grouped ? job : i] =
            pushed ? cell_of(fixed_.cells[owner], token, me_, member.slot) : nullptr;
        if (pushed && part.bytes.begin == 0) team_.add(&op_.scratch.moved[0][owner], 1);
      });
      gather(call_.grouped ? piece.count : piece.count * width, call_.grouped ? width : 1,
             part.bytes, /*streaming=*/false);
    });
  }

  // The owner's side. `cells` begins with those of `first_token`.
  FERRY_SHARED void add(Part part, std::byte* cells, int first_token) const {
    const int fanin = plan_.topk + call_.biases;
    in_pieces(part.rows, kTableEntries / fanin, [&](Span piece) {
      team_.each(piece.count * plan_.topk, [&](int i) {
        const int job = i / plan_.topk;
        const int slot = i - job * plan_.topk;
        const int token = piece.begin + job;
        const Route route = plan_.routes(token)[slot];
        Term* terms = fixed_.terms + job * fanin;
        terms[call_.biases + (call_.grouped ? static_cast<int>(route.order) : slot)] =
            term(route, slot, cells, token - first_token, part.bytes.begin == 0);
        if (slot != 0) return;
        fixed_.to[job] = call_.out.data + token * call_.out.pitch;
        for (int b = 0; b < call_.biases; ++b) {
          terms[b] = {call_.bias[b].data + token * call_.bias[b].pitch, 1.0F, Term::kOuter};
        }
      });
      gather(piece.count, fanin, part.bytes, /*streaming=*/!small(me_));
    });
  }

  FERRY_SHARED Term term(const Route& route, int slot, std::byte* cells, int token,
                         bool counted) const {
    constexpr Term kNoTerm{nullptr, 0.0F, Term::kOuter};
    if (route.place < 0) return kNoTerm;
    const int rank = plan_.rank_of(route.place);
    const float weight = call_.weighted ? route.weight : 1.0F;
    const bool lead = route.member == 0;
    if (plan_.by_rank() && !lead) return kNoTerm;
    const bool partial = call_.grouped && !plan_.by_rank();

    const CombineCall::Rows input = fixed_.input[rank];
    if (rank != me_ && (input.data == nullptr || (partial && route.others > 0))) {
      if (partial && !lead) return kNoTerm;
      return {cell_of(cells, token, rank, slot), partial ? 1.0F : weight, Term::kOuter};
    }
    const int64_t row = plan_.row_of(route, rank, scratch_.base);
    const int64_t rows = op_.headers[rank].lent.rows;
    if (row < 0 || row >= rows) {
      op_.fail({Fault::kOutOfBounds, rank, {row, rows}});
      return kNoTerm;
    }
    if (rank != me_ && counted) team_.add(&op_.scratch.moved[1][rank], 1);
    const Term::Role role = route.member == route.others ? Term::kClose : Term::kInner;
    return {input.data + row * input.pitch, weight, partial ? role : Term::kOuter};
  }

  // ---- The end ----

  // A lender that timed out did not wait for this rank, and may have reused its input since. It
  // says that it has halted before it does, so looking after the last read settles the matter.
  FERRY_SHARED void distrust_halted_lenders() const {
    team_.each(plan_.ranks, [&](int p) {
      team_.fence();
      if (p != me_ && op_.headers[p].lent.offset >= 0 && op_.has_halted(p)) {
        op_.fail(op_.control(me_).last_words[p]);
      }
    });
  }

  FERRY_SHARED void finish() const {
    distrust_halted_lenders();
    if (!op_.succeeded()) poison();
    op_.finish(/*fenced=*/true);
    if (op_.has(kRelease)) op_.release();
    op_.answer();
  }

  FERRY_SHARED void poison() const {
    const bool wide = call_.dtype == FERRY_FLOAT32;
    for (int token = 0; token < plan_.tokens; ++token) {
      auto* halves = reinterpret_cast<uint16_t*>(call_.out.data + token * call_.out.pitch);
      team_.spread(call_.row_bytes / 2,
                   [&](int i) { halves[i] = wide && i % 2 == 0 ? 0xffff : kNan16; });
    }
  }

  CombineScratch scratch_;
  Operation<Team> op_;
  Team& team_;
  const Context& context_;
  const CombineCall& call_;
  const Plan& plan_;
  CombineScratch::Fixed& fixed_;
  int me_;
};

}  // namespace ferry

// What Python can call. Each function takes a tuple of its arguments, and gives one value.
//
// An object that Python holds may point into another. Python then holds that one too.

#include <functional>

#include "backends/weight_stream.hpp"
#include "lowering/lower.hpp"
#include "search/attempts.hpp"

#ifdef _WIN32
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace {

template <class T>
using Shared = std::shared_ptr<T>;

template <class T>
Shared<T> held(T value) {
    return std::make_shared<T>(std::move(value));
}

// The cycle model

auto best_blocks(Shared<Device> device, Job job, vector<Shape> shapes) {
    vector<std::tuple<Shape, Int, Int, double, double>> found;
    for (Shape shape : shapes) {
        const Block& block = BlockChoices::of(device, job).best(shape);
        found.emplace_back(block.shape, block.mode - job.workload->modes.data(), block.cycles,
                           block.pace.head, block.pace.body);
    }
    return found;
}

auto cost_block(Shared<Device> device, Job job, Shape shape, Shape block, Padding padding) {
    const Mode& mode = job.workload->least_wasteful(shape);
    Cost cost =
        Pipeline(*device, job, mode, shape, block, padding).cost(mode.weight_bytes_per_channel);
    const Pace& pace = cost.pace;
    double store = (cost.transfers.end() - 1)->cycles;
    return std::tuple(pace.head, pace.body, pace.tail, cost.mac, cost.array, cost.output, store,
                      array{pace.sram_cycles, pace.external_cycles});
}

Int dma_cycles(Shared<Device> device, Memory source, optional<Memory> destination, Int size) {
    return dma_pace(dma_transfers(*device, source, destination, size)).cycles();
}

// Programs

std::string timeline(Shared<Device> device, Program program, Memory commands_home) {
    vector<Moment> moments = time_program(*device, program, commands_home, true);
    return {reinterpret_cast<const char*>(moments.data()), moments.size() * sizeof(Moment)};
}

auto waits(Npu npu, Program program, WrongStarts wrong) {
    synchronise(npu, program, wrong);
    vector<std::tuple<Int, optional<Int>, optional<Int>>> found;
    for (const Step& step : program.steps)
        found.emplace_back(step.block_dependency, step.dma_wait, step.kernel_wait);
    return found;
}

auto explicit_waits(Npu npu, Program program) {
    add_explicit_waits(npu, program);
    vector<optional<Int>> found;
    for (const Step& step : program.steps) found.push_back(step.dma_wait);
    return found;
}

auto pairings(Npu npu, Program program, vector<array<Int, 2>> pairs) {
    vector<Pairing> found;
    for (auto [before, position] : pairs)
        found.push_back(
            pairing_of(npu, program, program.steps.at(before), program.steps.at(position)));
    return found;
}

// The checker

std::string expand_weights(std::string stream, Int most) {
    auto weights = weight_stream::expand(stream, most);
    return {reinterpret_cast<const char*>(weights.data()), weights.size() * sizeof(weights[0])};
}

// The search

Shared<Solver> solver(Shared<Graph> graph, vector<Int> order, vector<Storage> storages,
                      Int effort) {
    return std::make_shared<Solver>(Problem(graph, order, std::move(storages), effort));
}

Int least_bytes(Shared<Solver> solver, Int forbidden) { return solver->least_bytes(forbidden); }

// Proposals with equal keys would give equal plans.
auto described(Proposal proposal) {
    Key key = key_of(proposal.schedule());
    key.insert(key.end(), proposal.needs.begin(), proposal.needs.end());
    Int techniques = 0;
    for (const auto& [price, cascade, _] : proposal.candidates) {
        techniques |= price.techniques;
        if (price.sram_bytes < price.apart_bytes)
            techniques |= cascade.tiling.is_whole() ? Technique::IN_PLACE : Technique::OVERLAP;
        if (price.load_bytes) techniques |= Technique::PREFETCH;
    }
    std::string bytes(reinterpret_cast<const char*>(key.data()), key.size() * sizeof(Int));
    double cycles = proposal.cycles;
    Int size = proposal.sram_bytes();
    return std::tuple(held(std::move(proposal)), bytes, cycles, size, techniques);
}

auto propose(Shared<Solver> solver, Int budget_bytes, Terms terms) {
    auto proposal = solver->propose(budget_bytes, terms);
    return proposal ? optional(described(std::move(*proposal))) : nullopt;
}

auto attempts(Shared<Solver> solver, Shared<Proposal> proposal, Terms terms) {
    Proposal encoded = solver->encoded(*proposal, terms);
    return std::tuple(std::make_shared<Attempts>(*solver, encoded, terms), encoded.cycles,
                      encoded.sram_bytes());
}

auto next_attempt(Shared<Attempts> attempts) {
    auto placed = attempts->next();
    return placed
               ? optional(std::tuple(
                     placed->floorplan, Int(std::bit_cast<std::uintptr_t>(placed->floorplan.get())),
                     placed->floorplan->sram_bytes, placed->budget_bytes, placed->cycles))
               : nullopt;
}

auto lay_out(Shared<Solver> solver, Schedule schedule, Int budget_bytes, Int forbidden) {
    auto floorplan = std::make_shared<Floorplan>(solver->runs, schedule, budget_bytes, forbidden);
    return std::tuple(floorplan, floorplan->sram_bytes);
}

Figures figures(Shared<Floorplan> floorplan, Int budget_bytes) {
    return figures_of(floorplan->problem.device, Lowering(*floorplan, {}).run(budget_bytes));
}

auto lower(Shared<Floorplan> floorplan, Int budget_bytes, vector<Int> resident) {
    Lowered lowered = Lowering(*floorplan, std::move(resident)).run(budget_bytes);
    return std::tuple(std::move(lowered.buffers), std::move(lowered.program.steps));
}

// Enough to tell what a runtime must provide: the first kernel and transfer of each Part.
auto outline(Shared<Floorplan> floorplan, Int budget_bytes) {
    Lowered lowered = Lowering(*floorplan, {}).placed(budget_bytes);
    std::set<pair<Int, Unit>> seen;
    std::erase_if(lowered.program.steps, [&](const Step& step) {
        return step.is_in_stream() && !seen.insert({step.part, step.unit}).second;
    });
    return std::tuple(std::move(lowered.buffers), std::move(lowered.program.steps));
}

// Explanations

// Each stage's stripe, its block and how its output is held.
auto stripes_of(const Interleaving& weave, const Cascade& cascade) {
    vector<std::tuple<Shape, optional<Shape>, Holding>> found;
    for (Int index = weave.first; index <= weave.last; ++index) {
        const Problem& problem = weave.problem;
        Shape stripe = largest_step(weave, index);
        optional<Shape> block;
        if (problem.stage(index).workload)
            block = blocks_for(problem, index, &weave, cascade.buffers(index)).best(stripe).shape;
        found.emplace_back(stripe, block, holding_of(weave.ring_of(problem.written(index))));
    }
    return found;
}

auto slots(Shared<Floorplan> floorplan) {
    using Stripes = decltype(stripes_of(std::declval<Interleaving>(), {}));
    vector<std::tuple<Cascade, Stripes, vector<Int>>> found;
    for (const Slot& slot : floorplan->slots)
        found.emplace_back(slot.cascade,
                           slot.run ? stripes_of(slot.run->weave, slot.cascade) : Stripes(),
                           vector<Int>());
    for (Int number = 0; number < length(floorplan->plots); ++number)
        if (const auto& plot = floorplan->plots[number]; plot && plot->memory == Memory::Sram)
            for (Int slot = plot->first; slot <= min(plot->last, length(found) - 1); ++slot)
                std::get<2>(found[slot]).push_back(number);
    return found;
}

auto price(Shared<Solver> solver, Cascade cascade, Int forbidden) {
    Pricer pricer(solver->problem);
    using Found = std::tuple<Int, Int, double, decltype(stripes_of(pricer.weave, cascade))>;
    if (!pricer.become(cascade.stretch())) return optional<Found>();
    Candidate own = pricer.candidate(pricer.subset_of(cascade.buffered));
    const Price& its = own.price;
    // With nothing loaded ahead of it.
    double cycles = cascade.copies == 1 ? its.cycles + its.load_cycles
                                        : max(its.cycles + its.ahead_cycles, its.load_cycles);
    Int size = own.bytes_without(forbidden) + its.load_bytes * (cascade.copies - 1);
    return optional(Found(size, its.techniques, cycles, stripes_of(pricer.weave, cascade)));
}

// The two algorithms that mean something without a graph, which tests hold to brute force

Placement placement(vector<Claim> claims, Int target_bytes, Int loads) {
    return loads ? place_with_loads(claims, loads, target_bytes, 1)
                 : place(claims, target_bytes, 1);
}

optional<Proposal> shortest_path(vector<Candidates> starting, Int budget_bytes, Terms terms) {
    Cuts cuts(length(starting), budget_bytes, terms);
    for (Int first = length(starting); first--; cuts.settle(first))
        for (const Candidate& each : starting[first])
            if (cuts.has_chance(each.cascade.last + 1, each.price.cycles)) cuts.offer(each);
    return cuts.best();
}

auto paced(Candidates passes, Int budget_bytes, Terms terms) {
    return std::tuple(Cuts::paced(passes, budget_bytes, terms));
}

template <auto function>
std::string called(Reader& request) {
    return []<class Result, class... Arguments>(Result (*)(Arguments...), Reader& reader) {
        return Writer::bytes_of(std::apply(function, reader.read<std::tuple<Arguments...>>()));
    }(function, request);
}

#define ENTRY(function) {#function, called<function>}
const std::map<std::string_view, std::string (*)(Reader&)> FUNCTIONS = {
    {"device", called<held<Device>>},
    {"workload", called<held<Workload>>},
    {"graph", called<held<Graph>>},
    ENTRY(best_blocks),
    ENTRY(cost_block),
    ENTRY(dma_cycles),
    ENTRY(timeline),
    ENTRY(waits),
    ENTRY(explicit_waits),
    ENTRY(pairings),
    ENTRY(expand_weights),
    ENTRY(solver),
    ENTRY(least_bytes),
    ENTRY(propose),
    ENTRY(attempts),
    ENTRY(next_attempt),
    ENTRY(lay_out),
    ENTRY(figures),
    ENTRY(lower),
    ENTRY(outline),
    ENTRY(slots),
    ENTRY(price),
    ENTRY(placement),
    ENTRY(shortest_path),
    ENTRY(paced),
};

enum Status { DONE, REFUSED, HOST_FAILED, OUT_OF_MEMORY, BROKEN };

Status run(const char* name, Reader request, std::string& reply) {
    try {
        return reply = FUNCTIONS.at(name)(request), DONE;
    } catch (const Refusal& refusal) {
        return reply = refusal.what(), REFUSED;
    } catch (const HostFailed&) {
        return HOST_FAILED;
    } catch (const std::bad_alloc&) {
        return OUT_OF_MEMORY;
    } catch (const std::exception& fault) {
        return reply = fault.what(), BROKEN;
    }
}

}  // namespace

// The reply lasts until the thread's next call ends.
EXPORT int cascader_call(const char* name, const char* request, Int size,
                         void (*question)(const char*, Int), const char** reply, Int* reply_size) {
    static thread_local std::string kept;
    Host host{question, {}};
    Host* outer = std::exchange(current_host, &host);
    std::string own;
    Status status = run(name, Reader({request, std::size_t(size)}), own);
    current_host = outer, kept = std::move(own);
    *reply = kept.data(), *reply_size = length(kept);
    return status;
}

EXPORT void cascader_answer(const char* bytes, Int size) {
    current_host->answer.emplace(bytes, size);
}

EXPORT void cascader_heed(int (*check)()) { check_signals = check; }

EXPORT void cascader_drop(Handle* handle) { delete handle; }

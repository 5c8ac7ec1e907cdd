// Runs a grid: blocks one after another, and their warps in random turns, some of them seldom.
// A kernel's own host code launches it, having been linked with `--wrap` for CUDA's functions.
#include "floats.h"
#include "memory.h"
#include "instructions.h"

#include <random>

enum { BRANCH, RETURN, BLOCK_BARRIER, SLEEP, FIRST_MEANING };  // as in program.py
constexpr int PATIENCE = 20'000;  // rounds of turns with no progress

struct Instruction {
  int opcode, predicate, negated, operands[14];  // a negative operand is a constant's complement
};

struct Program {
  Instruction* code;
  u64* constants;
  int registers;
} program;

std::vector<Meaning> used;  // by opcode
std::mt19937 chance;
int latest;  // instruction, for messages
std::string fault;

struct Warp {
  std::vector<u64> registers;
  Copies copies[LANES];
  std::map<int, u32> places;  // the lanes that are at each instruction
  u32 alive;
  int barrier, barrier_threads, slowness;

  // The lanes that are furthest behind go first, and stop where they meet others.
  void take_turn(int steps) {
    for (auto place = places.begin(); steps > 0 && alive && barrier < 0;) {
      require(place != places.end(), "a warp's lanes wait for each other in different places");
      auto [at, lanes] = std::pair<int, u32>(*place);
      if (lanes != alive && is_collective(program.code[at])) {
        ++place;
        continue;
      }
      places.erase(place);
      do {
        steps--;
        run(at, lanes, steps);
      } while (lanes == alive && alive && steps > 0 && barrier < 0);
      if (lanes) places[at] |= lanes;
      place = places.begin();
    }
  }

  static bool is_collective(const Instruction& own) {
    return own.opcode == BLOCK_BARRIER || used[own.opcode].together;
  }

  void run(int& at, u32& lanes, int& steps) {
    const Instruction& own = program.code[latest = at++];
    Step step{{}, lanes, copies};
    for (int i = 0; i < 14; i++) {
      int index = own.operands[i];
      step.operands[i] = index < 0 ? program.constants + LANES * ~index : &registers[LANES * index];
    }
    if (own.predicate >= 0)
      EACH_LANE {
        bool holds = registers[LANES * own.predicate + lane];
        step.lanes &= ~(u32(holds == own.negated) << lane);
      }
    if (!step.lanes) return;
    require(!is_collective(own) || step.lanes == alive, "only some lanes run a collective");
    int first = step.operands[0][0];
    switch (own.opcode) {
      case BRANCH:
        if (step.lanes == lanes) at = first;
        else places[first] |= step.lanes, lanes &= ~step.lanes;
        break;
      case RETURN: alive &= ~step.lanes, lanes &= ~step.lanes, progress++; break;
      case BLOCK_BARRIER: barrier = first, barrier_threads = step.operands[1][0], progress++; break;
      case SLEEP: steps = 0; break;
      default: used[own.opcode].run(step);
    }
  }
};

void release_barriers(std::vector<Warp>& warps) {
  for (Warp& own : warps) {
    int barrier = own.barrier;
    if (barrier < 0) continue;
    int there = std::ranges::count(warps, barrier, &Warp::barrier);
    int living = warps.size() - std::ranges::count(warps, 0u, &Warp::alive);
    if (there == (own.barrier_threads ? own.barrier_threads / LANES : living))
      for (Warp& each : warps) each.barrier = each.barrier == barrier ? -1 : each.barrier;
  }
}

struct Launch {  // the start of cudaLaunchConfig_t
  u32 grid[3], block[3];
  size_t shared;
};

void run_block(const Launch& launch, u32 block, std::vector<Warp>& warps) {
  shared_bytes.assign(launch.shared, POISON);
  barriers.clear();
  for (u32 id = 0; Warp& own : warps) {
    own.places = {{0, own.alive = ALL}};
    own.barrier = -1;
    own.slowness = chance() % 3 ? 1 : 6;
    own.registers.resize(LANES * program.registers, ~0ull);
    EACH_LANE {
      u32 across = launch.grid[0];
      u32 special[] = {id++, u32(lane), block % across, block / across, across, launch.grid[1]};
      for (int i = 0; i < 6; i++) own.registers[LANES * i + lane] = special[i];  // as in program.py
      own.copies[lane].queue.clear(), own.copies[lane].arrivals = 0;
    }
  }
  for (int idle = 0; std::ranges::any_of(warps, &Warp::alive); idle++) {
    require(idle < PATIENCE, "every warp waits");
    u64 before = progress;
    for (Warp& own : warps) {
      if (chance() % own.slowness == 0) own.take_turn(50 + chance() % 3000);
      if (chance() % 3 == 0)
        EACH_LANE if (own.copies[lane].arrivals) own.copies[lane].finish_some();
    }
    release_barriers(warps);
    if (progress != before) idle = 0;
  }
}

extern "C" {

int opcode_of(const char* name) {
  if (used.empty()) define_instructions(), used.resize(FIRST_MEANING);
  if (!meanings.contains(name)) return -1;
  used.push_back(meanings[name]);
  return used.size() - 1;
}

// For the next launch.
void prepare(Instruction* code, u64* constants, int registers, Tensor* living, int count) {
  program = {code, constants, registers};
  tensors.clear(), fault.clear();
  for (int i = 0; i < count; i++) tensors[living[i].start + living[i].size] = living[i];
}

const char* last_fault() { return fault.c_str(); }
int last_instruction() { return latest; }

constexpr int MOST_SHARED = 101'376;

int __wrap_cudaLaunchKernelExC(Launch* launch, void*, void** arguments) try {
  require(launch->shared <= MOST_SHARED, "a block asks for too much shared memory");
  require(launch->grid[0] && launch->grid[1] && launch->grid[1] < 65'536, "the grid is invalid");
  static std::map<u32, std::vector<Warp>> kept;
  auto& warps = kept.try_emplace(launch->block[0], launch->block[0] / LANES).first->second;
  std::vector<u32> blocks(launch->grid[0] * launch->grid[1]);
  std::iota(blocks.begin(), blocks.end(), 0);
  std::ranges::shuffle(blocks, chance);
  parameters = arguments;
  for (u32 block : blocks) run_block(*launch, block, warps);
  return 0;
} catch (const std::runtime_error& error) {
  fault = error.what();
  return 0;
}

// The rest that the host code calls. Any device has one GPU's worth of shared memory.
int __wrap_cudaDeviceGetAttribute(int* value) { return *value = MOST_SHARED, 0; }
int __wrap_cudaDriverGetVersion(int* version) { return *version = 13'000, 0; }
int __wrap_cudaGetDevice(int* index) { return *index = 0, 0; }
int __wrap_cudaGetDeviceCount(int* count) { return *count = 1, 0; }
int __wrap_cudaLibraryLoadData(void** library) { return *library = &program, 0; }
int __wrap_cudaLibraryGetKernel(void** kernel) { return *kernel = &program, 0; }
int __wrap_cudaLibraryUnload() { return 0; }
int __wrap_cudaFuncSetAttribute() { return 0; }
int __wrap_cudaKernelSetAttributeForDevice() { return 0; }

// The function is asked for a kernel's static shared memory, of which there is none.
int __wrap_cudaGetDriverEntryPointByVersion(const char*, void** function, u32, u64, int* status) {
  *function = (void*)__wrap_cudaGetDevice;
  if (status) *status = 0;
  return 0;
}
}

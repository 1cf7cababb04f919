// A simulator of NVIDIA's driver, for tests on machines without a GPU. It runs the real kernel
// sources through the real launch code, and models no timing. settings.h lists its settings.
#include <dlfcn.h>
#include <sys/mman.h>

#include <climits>
#include <map>
#include <mutex>

#include "compiler.h"
#include "device.h"
#include "scheduler.h"
#include "stream.h"

// The values of these constants are those of cuda.h.
enum Result {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    INVALID_PTX = 218,
    UNSUPPORTED_PTX_VERSION = 222,
    NOT_FOUND = 500,
    ILLEGAL_ADDRESS = 700,
    LAUNCH_FAILED = 719,
    COOPERATIVE_LAUNCH_TOO_LARGE = 720,
    INVALID_CLUSTER_SIZE = 912
};

enum DeviceAttribute {
    MULTIPROCESSOR_COUNT = 16,
    INTEGRATED = 18,
    PCI_BUS_ID = 33,
    PCI_DOMAIN_ID = 50,
    COMPUTE_CAPABILITY_MAJOR = 75,
    COMPUTE_CAPABILITY_MINOR = 76,
    MAX_SHARED_MEMORY_PER_MULTIPROCESSOR = 81,
    COOPERATIVE_LAUNCH = 95,
    MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97
};

constexpr int FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8;
constexpr int FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 14;
constexpr int LAUNCH_ATTRIBUTE_COOPERATIVE = 2;
constexpr int LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION = 4;

constexpr size_t ALLOCATION_ALIGNMENT = 256;
constexpr size_t PAGE_BYTES = 4096;
// No real card is on this bus, so NVML's figures for one are never applied to the simulator.
constexpr int PCI_BUS = 255;

struct Function {
    std::string name;
    std::string module_name;
    Kernel kernel;
    int argument_bytes;
    unsigned max_threads;
    unsigned max_shared_bytes = DEFAULT_SHARED_BYTES;
    bool allows_non_portable_clusters = false;
};

struct Module {
    std::string ptx;
    std::string name;
    void* library;
    std::map<std::string, Function> functions;

    // Returns the number that follows the first `label` after the offset `start`.
    float parse_number_after(const std::string& label, size_t start = 0) const {
        return atof(&ptx.at(ptx.find(label, start)) + label.size());
    }
};

struct Node {
    std::function<void()> run;
    std::vector<int> dependencies;
};

typedef std::vector<Node> Graph;

struct LaunchAttribute {
    int id;
    alignas(8) unsigned value[16];
};

struct LaunchConfig {
    unsigned grid[3];
    unsigned block[3];
    unsigned shared_bytes;
    Frontier* stream;
    LaunchAttribute* attributes;
    unsigned attribute_count;

    unsigned get_attribute(int id, unsigned default_value) const {
        for (unsigned index = 0; index < attribute_count; index++) {
            if (attributes[index].id == id) return attributes[index].value[0];
        }
        return default_value;
    }

    unsigned get_cluster_size() const {
        return get_attribute(LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, 1);
    }

    bool is_cooperative() const {
        return get_attribute(LAUNCH_ATTRIBUTE_COOPERATIVE, 0);
    }

    Result validate(const Function& function) const {
        const Device& device = get_device();
        bool is_block_valid = block[0] > 0 && block[0] % WARP_SIZE == 0 &&
                              block[0] <= function.max_threads &&
                              shared_bytes <= function.max_shared_bytes;
        bool is_grid_valid = grid[0] > 0 && grid[1] > 0 && grid[1] <= MAX_GRID_Y;
        if (!is_block_valid || !is_grid_valid) return INVALID_VALUE;

        unsigned cluster_size = get_cluster_size();
        bool is_allowed =
            cluster_size <= MAX_PORTABLE_CLUSTER_SIZE || function.allows_non_portable_clusters;
        if (!is_allowed || cluster_size > device.architecture.max_cluster_size ||
            grid[0] % cluster_size != 0 || device.count_active_clusters(cluster_size) == 0) {
            return INVALID_CLUSTER_SIZE;
        }
        // The register count is unknown here, so a multiprocessor is assumed to hold one block.
        if (is_cooperative() && grid[0] * grid[1] > device.multiprocessor_count) {
            return COOPERATIVE_LAUNCH_TOO_LARGE;
        }
        return SUCCESS;
    }
};

static thread_local Graph* captured_graph;
// Guards the scheduler and the allocations.
static std::mutex device_mutex;
static std::map<uintptr_t, size_t> allocations;
static size_t allocated_bytes;
// As on a GPU, an error in a kernel persists until the process exits.
static int sticky_error = SUCCESS;

static int get_driver_version() {
    return get_setting("SIM_DRIVER", 13000);
}

static size_t get_free_bytes_at_start() {
    return get_setting("SIM_FREE", get_device().get_total_bytes());
}

static size_t round_up_to_pages(size_t bytes) {
    return (bytes + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES;
}

// Adds `run` to the graph that is being captured, or else runs it now.
static int enqueue(Frontier* stream, std::function<void()> run) {
    if (sticky_error) return sticky_error;
    if (captured_graph) {
        captured_graph->push_back({run, *stream});
        *stream = {int(captured_graph->size()) - 1};
    } else {
        std::lock_guard lock(device_mutex);
        run();
    }
    return SUCCESS;
}

static void run_with_dependencies(const Graph& graph, int index, std::vector<bool>& is_done) {
    if (is_done[index]) return;
    is_done[index] = true;
    for (int dependency : graph[index].dependencies) {
        run_with_dependencies(graph, dependency, is_done);
    }
    if (!sticky_error) graph[index].run();
}

static void log_launch(const LaunchInfo& info) {
    static FILE* log = getenv("SIM_LAUNCH_LOG") ? fopen(getenv("SIM_LAUNCH_LOG"), "ae") : nullptr;
    if (!log) return;
    fprintf(log, "%s\t%s\t%ux%u\n", info.kernel.c_str(), info.module.c_str(), info.grid_x,
            info.grid_y);
    fflush(log);
}

static bool has_fault(const char* setting, const LaunchInfo& info) {
    return matches_setting(setting, info.kernel + " " + info.module);
}

int sim_enqueue_launch(Frontier* stream, const LaunchInfo& info, std::function<const char*()> run) {
    bool is_broken = has_fault("SIM_BROKEN", info);
    bool is_faulty = has_fault("SIM_FAULTY", info);
    return enqueue(stream, [=] {
        log_launch(info);
        if (is_faulty) sticky_error = ILLEGAL_ADDRESS;
        if (is_faulty || is_broken) return;
        if (const char* cause = run()) {
            fprintf(stderr, "CUDA simulator: %s: %s\n", info.kernel.c_str(), cause);
            // A kernel that waits too long executes `trap`, which the driver reports as this.
            sticky_error = LAUNCH_FAILED;
        }
    });
}

// clang-format off
#define DEFINE_NO_OP(name) int name() { return SUCCESS; }
#define DEFINE_GETTER(name, Type, value) int name(Type* result) { *result = value; return SUCCESS; }
#define DEFINE_DESTRUCTOR(name, Type) int name(Type* object) { delete object; return SUCCESS; }
// clang-format on

extern "C" {

// There is one device with one context, and a graph needs no upload.
DEFINE_NO_OP(cuDevicePrimaryCtxRelease_v2)
DEFINE_NO_OP(cuCtxSetCurrent)
DEFINE_NO_OP(cuGraphUpload)
DEFINE_GETTER(cuDriverGetVersion, int, get_driver_version())
DEFINE_GETTER(cuDeviceGetCount, int, 1)
DEFINE_GETTER(cuDeviceGet, int, 0)
DEFINE_GETTER(cuStreamCreate, Frontier*, new Frontier)
DEFINE_GETTER(cuEventCreate, Frontier*, new Frontier)
DEFINE_DESTRUCTOR(cuStreamDestroy_v2, Frontier)
DEFINE_DESTRUCTOR(cuEventDestroy_v2, Frontier)
DEFINE_DESTRUCTOR(cuModuleUnload, Module)
DEFINE_DESTRUCTOR(cuGraphDestroy, Graph)
DEFINE_DESTRUCTOR(cuGraphExecDestroy, Graph)

// The device.

int cuInit() {
    // Makes this library's symbols global, so that kernels find the sim_ functions.
    Dl_info library;
    dladdr((void*)log_launch, &library);
    dlopen(library.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL);
    return get_setting("SIM_INIT_ERROR", SUCCESS);
}

// As in NVIDIA's driver, an unknown code has no string.
int cuGetErrorString(int error, const char** text) {
    *text = error <= INVALID_CLUSTER_SIZE ? "simulated error" : nullptr;
    return *text ? SUCCESS : INVALID_VALUE;
}

int cuDeviceGetName(char* name, int capacity) {
    snprintf(name, capacity, "%s (simulated)", get_device().name);
    return SUCCESS;
}

int cuDevicePrimaryCtxRetain(void** context) {
    *context = &allocations;  // Any pointer that is not null.
    return get_setting("SIM_CONTEXT_ERROR", SUCCESS);
}

int cuDeviceGetAttribute(int* value, int attribute) {
    const Device& device = get_device();
    std::map<int, int> attributes{
        {MULTIPROCESSOR_COUNT, device.multiprocessor_count},
        {INTEGRATED, get_setting("SIM_INTEGRATED", 0)},
        {PCI_BUS_ID, PCI_BUS},
        {PCI_DOMAIN_ID, 0},
        {COMPUTE_CAPABILITY_MAJOR, device.compute_capability / 10},
        {COMPUTE_CAPABILITY_MINOR, device.compute_capability % 10},
        {MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, device.architecture.multiprocessor_shared_kib << 10},
        {COOPERATIVE_LAUNCH, 1},
        {MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, device.get_max_block_shared_bytes()},
    };
    if (!attributes.count(attribute)) return INVALID_VALUE;
    *value = attributes[attribute];
    return SUCCESS;
}

// Memory.

int cuMemGetInfo_v2(size_t* free_bytes, size_t* total_bytes) {
    *total_bytes = get_device().get_total_bytes();
    *free_bytes = get_free_bytes_at_start() - allocated_bytes;
    return SUCCESS;
}

// Each buffer is filled with POISON, and lies between two inaccessible guard pages.
int cuMemAlloc_v2(uintptr_t* address, size_t bytes) {
    if (sticky_error) return sticky_error;
    std::lock_guard lock(device_mutex);
    size_t limit = get_setting("SIM_REALLY_FREE", get_free_bytes_at_start());
    if (allocated_bytes + bytes > limit) return OUT_OF_MEMORY;

    size_t usable_bytes = round_up_to_pages(bytes);
    void* mapping =
        mmap(nullptr, usable_bytes + 2 * PAGE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char* pages = (char*)mapping + PAGE_BYTES;
    mprotect(pages, usable_bytes, PROT_READ | PROT_WRITE);
    memset(pages, POISON, usable_bytes);
    uintptr_t unaligned = uintptr_t(pages + usable_bytes - bytes);
    *address = unaligned / ALLOCATION_ALIGNMENT * ALLOCATION_ALIGNMENT;
    allocations[*address] = bytes;
    allocated_bytes += bytes;
    return SUCCESS;
}

int cuMemFree_v2(uintptr_t address) {
    std::lock_guard lock(device_mutex);
    size_t bytes = allocations.at(address);
    uintptr_t mapping = address / PAGE_BYTES * PAGE_BYTES - PAGE_BYTES;
    munmap((void*)mapping, round_up_to_pages(bytes) + 2 * PAGE_BYTES);
    allocations.erase(address);
    allocated_bytes -= bytes;
    return SUCCESS;
}

int cuMemHostAlloc(void** memory, size_t bytes) {
    *memory = malloc(bytes);
    return SUCCESS;
}

int cuMemFreeHost(void* memory) {
    free(memory);
    return SUCCESS;
}

int cuMemsetD8Async(void* target, unsigned char value, size_t bytes, Frontier* stream) {
    return enqueue(stream, [=] { memset(target, value, bytes); });
}

int cuMemcpyHtoDAsync_v2(void* target, const void* source, size_t bytes, Frontier* stream) {
    return enqueue(stream, [=] { memcpy(target, source, bytes); });
}

int cuMemcpyDtoHAsync_v2(void* target, const void* source, size_t bytes, Frontier* stream) {
    return enqueue(stream, [=] { memcpy(target, source, bytes); });
}

// Kernels.

int cuModuleLoadData(Module** loaded, const char* ptx) {
    if (sticky_error) return sticky_error;
    Module module{ptx, parse_module_name(ptx), nullptr, {}};
    // PTX 8.0 requires CUDA 12.0, PTX 8.1 requires CUDA 12.1, and so on.
    int min_driver = 12000 + 10 * int(10 * (module.parse_number_after("\n.version ") - 8) + 0.5f);
    if (min_driver > get_driver_version()) return UNSUPPORTED_PTX_VERSION;
    if (module.parse_number_after("\n.target sm_") > get_device().compute_capability) {
        return INVALID_PTX;
    }
    module.library = compile_for_host(module.name);
    if (!module.library) return INVALID_PTX;
    *loaded = new Module(module);
    return SUCCESS;
}

// The entry must also exist in the PTX, which gives its parameter size and its launch bounds.
int cuModuleGetFunction(Function** function, Module* module, const char* name) {
    Kernel kernel = (Kernel)dlsym(module->library, name);
    size_t entry = module->ptx.find(std::string(".entry ") + name + "(");
    if (!kernel || entry == std::string::npos) return NOT_FOUND;
    int argument_bytes = module->parse_number_after("_param_0[", entry);
    unsigned max_threads = module->parse_number_after(".maxntid ", entry);
    Function found{name, module->name, kernel, argument_bytes, max_threads};
    *function = &module->functions.emplace(name, found).first->second;
    return SUCCESS;
}

int cuFuncSetAttribute(Function* function, int attribute, unsigned value) {
    if (attribute == FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) {
        function->allows_non_portable_clusters = value;
    } else if (attribute == FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
        if (value > get_device().get_max_block_shared_bytes()) return INVALID_VALUE;
        function->max_shared_bytes = value;
    }
    return SUCCESS;
}

int cuOccupancyMaxActiveClusters(int* count, Function* function, const LaunchConfig* config) {
    *count = get_device().count_active_clusters(config->get_cluster_size());
    return config->validate(*function);
}

int cuLaunchKernelEx(const LaunchConfig* config, Function* function, char** parameters) {
    if (Result error = config->validate(*function)) return error;
    LaunchInfo info{function->name, function->module_name, config->grid[0], config->grid[1]};
    Launch launch;
    launch.kernel = function->kernel;
    launch.arguments.assign(parameters[0], parameters[0] + function->argument_bytes);
    launch.grid = {config->grid[0], config->grid[1]};
    launch.block_threads = config->block[0];
    launch.shared_bytes = config->shared_bytes;
    // The blocks of a cooperative launch run concurrently, like those of a cluster.
    launch.cluster_size = config->is_cooperative() ? config->grid[0] : config->get_cluster_size();
    launch.has_broken_mbarrier = has_fault("SIM_BROKEN_MBARRIER", info);
    launch.drops_writes = has_fault("SIM_DROPPED_WRITES", info);
    return sim_enqueue_launch(config->stream, info, [=] { return run_grid(launch); });
}

// Streams and graphs. Work runs synchronously, so synchronising only reports errors.

int cuStreamSynchronize() {
    return sticky_error;
}

int cuEventSynchronize() {
    return sticky_error;
}

int cuEventRecord(Frontier* event, Frontier* stream) {
    *event = *stream;
    return SUCCESS;
}

int cuStreamWaitEvent(Frontier* stream, Frontier* event) {
    stream->insert(stream->end(), event->begin(), event->end());
    return SUCCESS;
}

int cuStreamBeginCapture_v2() {
    captured_graph = new Graph;
    return SUCCESS;
}

int cuStreamEndCapture(Frontier* stream, Graph** graph) {
    stream->clear();
    *graph = captured_graph;
    captured_graph = nullptr;
    return SUCCESS;
}

int cuGraphInstantiateWithFlags(Graph** executable, Graph* graph) {
    *executable = new Graph(*graph);
    return SUCCESS;
}

// Nodes run in reverse order, as far as the edges allow, so a missing edge gives a wrong result.
int cuGraphLaunch(Graph* graph) {
    std::lock_guard lock(device_mutex);
    static long launch_count;
    if (++launch_count > get_setting("SIM_LOST_AFTER", LONG_MAX)) {
        sticky_error = get_setting("SIM_LOST_ERROR", LAUNCH_FAILED);
    }
    if (sticky_error) return sticky_error;
    std::vector<bool> is_done(graph->size());
    for (int index = graph->size() - 1; index >= 0; index--) {
        run_with_dependencies(*graph, index, is_done);
    }
    return SUCCESS;
}
}

// A Vulkan driver that forwards to Mesa's software driver, with other limits or an injected fault.
//
// PROXY_LIMITS="OFFSET=VALUE ..."    overwrites u32 fields of VkPhysicalDeviceProperties
// PROXY_LOG=FILE                     appends "device" or "pipeline" to FILE when one is created
//
// PROXY_FAULT selects a fault, and PROXY_FAULT_ARGUMENT is its argument:
//
// device-lost FILE               once FILE exists, every wait reports a lost device
// dropped-submission FILE        once FILE exists, one submission does nothing and reports nothing
// buffer-out-of-memory BYTES     vkCreateBuffer fails if the live buffers would exceed BYTES
// submit-out-of-memory BYTES     vkQueueSubmit fails while the live buffers exceed BYTES
// broken-pipeline INDEX          the pipeline created at that position is never dispatched

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <dlfcn.h>
#include <fstream>
#include <map>
#include <sstream>
#include <string>
#include <unistd.h>

namespace {

// From vulkan_core.h, so that the tests do not need the Vulkan headers.
constexpr int VK_ERROR_OUT_OF_DEVICE_MEMORY = -2;
constexpr int VK_ERROR_DEVICE_LOST = -4;
using Handle = void*;
struct StructHeader {
    int type;
    void* next;
};
struct BufferCreateInfo {
    StructHeader header;
    uint32_t flags;
    uint64_t size;
};

using GetProcAddr = void* (*)(Handle, const char* name);
GetProcAddr real_get_device_proc_addr;
void (*real_get_properties)(Handle, char* properties);
void (*real_get_properties2)(Handle, char* properties);
int (*real_create_device)(Handle, const void* info, const void* allocator, Handle*);
int (*real_create_buffer)(Handle, const BufferCreateInfo*, const void* allocator, Handle*);
void (*real_destroy_buffer)(Handle, Handle buffer, const void* allocator);
int (*real_create_pipelines)(Handle, Handle, uint32_t, const void*, const void*, Handle*);
void (*real_bind_pipeline)(Handle, int bind_point, Handle pipeline);
void (*real_dispatch)(Handle, uint32_t x, uint32_t y, uint32_t z);
int (*real_submit)(Handle, uint32_t count, const void* submissions, Handle fence);
int (*real_wait)(Handle, const void* info, uint64_t timeout);

std::map<Handle, uint64_t> buffer_sizes;
uint64_t live_buffer_bytes = 0;
uint64_t pipeline_count = 0;
Handle broken_pipeline = nullptr;
bool is_broken_pipeline_bound = false;
bool is_dropping_submission = false;
bool has_dropped_submission = false;

void* find_real_symbol(const char* name) {
    static void* driver = dlopen("libvulkan_lvp.so", RTLD_NOW);
    return dlsym(driver, name);
}

std::string get_variable(const char* name) {
    const char* value = getenv(name);
    return value ? value : "";
}

bool has_fault(const char* fault) {
    return get_variable("PROXY_FAULT") == fault;
}

uint64_t parse_fault_argument() {
    return std::stoull(get_variable("PROXY_FAULT_ARGUMENT"));
}

bool is_triggered(const char* fault) {
    return has_fault(fault) && access(get_variable("PROXY_FAULT_ARGUMENT").c_str(), F_OK) == 0;
}

void log_event(const char* event) {
    std::ofstream(get_variable("PROXY_LOG"), std::ios::app) << event << '\n';
}

void override_limits(char* properties) {
    std::istringstream overrides(get_variable("PROXY_LIMITS"));
    size_t offset;
    char equals_sign;
    uint32_t value;
    while (overrides >> offset >> equals_sign >> value) {
        memcpy(properties + offset, &value, sizeof value);
    }
}

void get_properties(Handle device, char* properties) {
    real_get_properties(device, properties);
    override_limits(properties);
}

void get_properties2(Handle device, char* properties) {
    real_get_properties2(device, properties);
    override_limits(properties + sizeof(StructHeader));
}

int create_device(Handle adapter, const void* info, const void* allocator, Handle* device) {
    log_event("device");
    return real_create_device(adapter, info, allocator, device);
}

int create_buffer(Handle device, const BufferCreateInfo* info, const void* allocator,
                  Handle* buffer) {
    if (has_fault("buffer-out-of-memory") &&
        live_buffer_bytes + info->size > parse_fault_argument()) {
        return VK_ERROR_OUT_OF_DEVICE_MEMORY;
    }
    int result = real_create_buffer(device, info, allocator, buffer);
    buffer_sizes[*buffer] = info->size;
    live_buffer_bytes += info->size;
    return result;
}

void destroy_buffer(Handle device, Handle buffer, const void* allocator) {
    live_buffer_bytes -= buffer_sizes[buffer];
    buffer_sizes.erase(buffer);
    real_destroy_buffer(device, buffer, allocator);
}

// wgpu creates one pipeline per call.
int create_pipelines(Handle device, Handle cache, uint32_t count, const void* infos,
                     const void* allocator, Handle* pipeline) {
    log_event("pipeline");
    int result = real_create_pipelines(device, cache, count, infos, allocator, pipeline);
    if (has_fault("broken-pipeline") && pipeline_count == parse_fault_argument()) {
        broken_pipeline = *pipeline;
    }
    pipeline_count++;
    return result;
}

void bind_pipeline(Handle commands, int bind_point, Handle pipeline) {
    is_broken_pipeline_bound = pipeline == broken_pipeline;
    real_bind_pipeline(commands, bind_point, pipeline);
}

void dispatch(Handle commands, uint32_t x, uint32_t y, uint32_t z) {
    if (!is_dropping_submission && !is_broken_pipeline_bound) {
        real_dispatch(commands, x, y, z);
    }
}

int submit(Handle queue, uint32_t count, const void* submissions, Handle fence) {
    if (has_fault("submit-out-of-memory") && live_buffer_bytes > parse_fault_argument()) {
        return VK_ERROR_OUT_OF_DEVICE_MEMORY;
    }
    // The dispatches recorded between this submission and the next are the ones dropped.
    has_dropped_submission |= is_dropping_submission;
    is_dropping_submission = !has_dropped_submission && is_triggered("dropped-submission");
    return real_submit(queue, count, submissions, fence);
}

int wait_semaphores(Handle device, const void* info, uint64_t timeout) {
    int result = real_wait(device, info, timeout);
    return is_triggered("device-lost") ? VK_ERROR_DEVICE_LOST : result;
}

// The result of one vkGet*ProcAddr call.
struct ProcLookup {
    std::string name;
    void* address;

    // If this lookup is for `proxied_name`, saves the driver's function and returns `proxy`
    // instead.
    template <typename Function>
    void intercept(const std::string& proxied_name, Function& real, Function proxy) {
        if (address && (name == proxied_name || name == proxied_name + "KHR")) {
            real = reinterpret_cast<Function>(address);
            address = reinterpret_cast<void*>(proxy);
        }
    }
};

void* get_device_proc_addr(Handle device, const char* name) {
    ProcLookup lookup{name, real_get_device_proc_addr(device, name)};
    lookup.intercept("vkCreateBuffer", real_create_buffer, create_buffer);
    lookup.intercept("vkDestroyBuffer", real_destroy_buffer, destroy_buffer);
    lookup.intercept("vkCreateComputePipelines", real_create_pipelines, create_pipelines);
    lookup.intercept("vkCmdBindPipeline", real_bind_pipeline, bind_pipeline);
    lookup.intercept("vkCmdDispatch", real_dispatch, dispatch);
    lookup.intercept("vkQueueSubmit", real_submit, submit);
    lookup.intercept("vkWaitSemaphores", real_wait, wait_semaphores);
    return lookup.address;
}

}  // namespace

extern "C" int vk_icdNegotiateLoaderICDInterfaceVersion(uint32_t* version) {
    return reinterpret_cast<int (*)(uint32_t*)>(find_real_symbol(__func__))(version);
}

extern "C" void* vk_icdGetInstanceProcAddr(Handle instance, const char* name) {
    auto real_lookup = reinterpret_cast<GetProcAddr>(find_real_symbol(__func__));
    ProcLookup lookup{name, real_lookup(instance, name)};
    lookup.intercept("vkGetDeviceProcAddr", real_get_device_proc_addr, get_device_proc_addr);
    lookup.intercept("vkGetPhysicalDeviceProperties", real_get_properties, get_properties);
    lookup.intercept("vkGetPhysicalDeviceProperties2", real_get_properties2, get_properties2);
    lookup.intercept("vkCreateDevice", real_create_device, create_device);
    return lookup.address;
}

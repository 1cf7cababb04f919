// A preloaded library that presents an Iris Xe (Tiger Lake) to Mesa's Intel driver, which can then
// compile shaders but not run them. Debian packages such shims only for other vendors.

#include <i915_drm.h>
#include <stdarg.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <xf86drm.h>

enum {
    INTEL_VENDOR_ID = 0x8086,
    IRIS_XE_DEVICE_ID = 0x9a49,
    SUBSLICES = 6,
    EUS_PER_SUBSLICE = 16
};

// Mapping /dev/zero gives new memory, which serves as a buffer object.
static char* nodes[DRM_NODE_MAX] = {[DRM_NODE_RENDER] = "/dev/zero"};
static drmPciBusInfo bus_info = {.dev = 2};
static drmPciDeviceInfo device_info = {INTEL_VENDOR_ID, IRIS_XE_DEVICE_ID};
static drmDevice device = {nodes, 1 << DRM_NODE_RENDER, DRM_BUS_PCI, {&bus_info}, {&device_info}};
static drmVersion version = {.name = "i915"};
static uint32_t last_handle = 0;

int drmGetDevices2(uint32_t flags, drmDevicePtr devices[], int max_devices) {
    if (devices) devices[0] = &device;
    return 1;
}

int drmGetDevice2(int fd, uint32_t flags, drmDevicePtr* result) {
    *result = &device;
    return 0;
}

drmVersionPtr drmGetVersion(int fd) {
    return &version;
}

void drmFreeDevice(drmDevicePtr* result) {}
void drmFreeDevices(drmDevicePtr devices[], int count) {}
void drmFreeVersion(drmVersionPtr result) {}

static int get_parameter(int parameter) {
    switch (parameter) {
    case I915_PARAM_CHIPSET_ID:
        return IRIS_XE_DEVICE_ID;
    case I915_PARAM_MMAP_GTT_VERSION:
        return 4;
    default:
        return 1;
    }
}

// Answers the topology query, and fails the others.
static void answer_query(struct drm_i915_query_item* item) {
    if (item->query_id != DRM_I915_QUERY_TOPOLOGY_INFO) {
        item->length = -1;
        return;
    }
    struct drm_i915_query_topology_info* topology = (void*)item->data_ptr;
    int eu_mask_bytes = SUBSLICES * EUS_PER_SUBSLICE / 8;
    if (item->length > 0) {
        *topology = (struct drm_i915_query_topology_info){.max_slices = 1,
                                                          .max_subslices = SUBSLICES,
                                                          .max_eus_per_subslice = EUS_PER_SUBSLICE,
                                                          .subslice_offset = 1,
                                                          .subslice_stride = 1,
                                                          .eu_offset = 2,
                                                          .eu_stride = EUS_PER_SUBSLICE / 8};
        topology->data[0] = 1;
        topology->data[1] = (1 << SUBSLICES) - 1;
        memset(topology->data + 2, 0xff, eu_mask_bytes);
    }
    item->length = sizeof *topology + 2 + eu_mask_bytes;
}

// Every DRM request succeeds. Those whose results the driver reads get plausible ones.
int ioctl(int fd, unsigned long request, ...) {
    va_list arguments;
    va_start(arguments, request);
    void* data = va_arg(arguments, void*);
    va_end(arguments);
    if (_IOC_TYPE(request) != DRM_IOCTL_BASE) return syscall(SYS_ioctl, fd, request, data);

    switch ((uint32_t)request) {
    case DRM_IOCTL_I915_GETPARAM: {
        drm_i915_getparam_t* query = data;
        *query->value = get_parameter(query->param);
        break;
    }
    case DRM_IOCTL_I915_QUERY:
        answer_query((void*)((struct drm_i915_query*)data)->items_ptr);
        break;
    case DRM_IOCTL_I915_GEM_CONTEXT_GETPARAM:
        // The driver asks for the size of the address space.
        ((struct drm_i915_gem_context_param*)data)->value = 1ull << 48;
        break;
    case DRM_IOCTL_I915_GEM_CREATE:
        ((struct drm_i915_gem_create*)data)->handle = ++last_handle;
        break;
    case DRM_IOCTL_SYNCOBJ_CREATE:
        ((struct drm_syncobj_create*)data)->handle = ++last_handle;
        break;
    }
    return 0;
}

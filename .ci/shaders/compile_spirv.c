// Usage: compile_spirv FILE...
// Creates a compute pipeline from each SPIR-V file on the first Vulkan device. Exits with 1 if one
// fails to compile, spills registers or keeps a variable in scratch memory. If VERBOSE is set, it
// prints all of the driver's statistics.

#define _GNU_SOURCE
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <vulkan/vulkan.h>

enum {
    MAX_BINDINGS = 16,
    MAX_IMMEDIATE_BYTES = 128,
    MAX_STATISTICS = 64,
    MAX_WORDS = 1 << 18
};

// A statistic whose name contains one of these must be zero. SLM is NVIDIA's per-thread memory.
static const char* const SPILL_STATISTICS[] = {"spill", "scratch", "SLM size"};
// NVK's count of uniform or predicate registers moved to general ones, which costs no memory
// access.
static const char REGISTER_MOVE_STATISTIC[] = "Spills to reg";

#define REQUIRE(call)                                                                              \
    do {                                                                                           \
        VkResult result = (call);                                                                  \
        if (result < 0) {                                                                          \
            fprintf(stderr, "%s returned %d\n", #call, result);                                    \
            exit(2);                                                                               \
        }                                                                                          \
    } while (0)

static VkPhysicalDevice find_adapter(void) {
    VkApplicationInfo application = {VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                     .apiVersion = VK_API_VERSION_1_3};
    VkInstanceCreateInfo info = {VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                                 .pApplicationInfo = &application};
    VkInstance instance;
    REQUIRE(vkCreateInstance(&info, NULL, &instance));
    uint32_t adapter_count = 1;
    VkPhysicalDevice adapter;
    REQUIRE(vkEnumeratePhysicalDevices(instance, &adapter_count, &adapter));
    return adapter;
}

// Enables every supported feature of these structs. Like wgpu's, the device thus has robust buffer
// access, whose bounds checks take registers.
static VkDevice create_device(VkPhysicalDevice adapter) {
    VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR statistics = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PIPELINE_EXECUTABLE_PROPERTIES_FEATURES_KHR};
    VkPhysicalDeviceRobustness2FeaturesEXT robustness = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_ROBUSTNESS_2_FEATURES_EXT, &statistics};
    VkPhysicalDeviceVulkan11Features vulkan_1_1 = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES, &robustness};
    VkPhysicalDeviceVulkan12Features vulkan_1_2 = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES, &vulkan_1_1};
    VkPhysicalDeviceFeatures2 features = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2,
                                          &vulkan_1_2};
    vkGetPhysicalDeviceFeatures2(adapter, &features);

    const char* extensions[] = {VK_KHR_PIPELINE_EXECUTABLE_PROPERTIES_EXTENSION_NAME,
                                VK_EXT_ROBUSTNESS_2_EXTENSION_NAME};
    float priority = 1;
    VkDeviceQueueCreateInfo queue = {VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO, .queueCount = 1,
                                     .pQueuePriorities = &priority};
    VkDeviceCreateInfo info = {VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                               .pNext = &features,
                               .queueCreateInfoCount = 1,
                               .pQueueCreateInfos = &queue,
                               .enabledExtensionCount = sizeof extensions / sizeof *extensions,
                               .ppEnabledExtensionNames = extensions};
    VkDevice device;
    REQUIRE(vkCreateDevice(adapter, &info, NULL, &device));
    return device;
}

// Returns a layout that is compatible with every shader.
static VkPipelineLayout create_layout(VkDevice device) {
    VkDescriptorSetLayoutBinding bindings[MAX_BINDINGS];
    for (uint32_t index = 0; index < MAX_BINDINGS; index++) {
        bindings[index] = (VkDescriptorSetLayoutBinding){index, VK_DESCRIPTOR_TYPE_STORAGE_BUFFER,
                                                         1, VK_SHADER_STAGE_COMPUTE_BIT};
    }
    VkDescriptorSetLayoutCreateInfo set_info = {VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO,
                                                .bindingCount = MAX_BINDINGS,
                                                .pBindings = bindings};
    VkDescriptorSetLayout set_layout;
    REQUIRE(vkCreateDescriptorSetLayout(device, &set_info, NULL, &set_layout));
    VkPushConstantRange immediates = {VK_SHADER_STAGE_COMPUTE_BIT, 0, MAX_IMMEDIATE_BYTES};
    VkPipelineLayoutCreateInfo info = {VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                       .setLayoutCount = 1, .pSetLayouts = &set_layout,
                                       .pushConstantRangeCount = 1,
                                       .pPushConstantRanges = &immediates};
    VkPipelineLayout layout;
    REQUIRE(vkCreatePipelineLayout(device, &info, NULL, &layout));
    return layout;
}

static VkPipeline compile_file(VkDevice device, VkPipelineLayout layout, const char* path) {
    static uint32_t code[MAX_WORDS];
    FILE* file = fopen(path, "rb");
    if (!file) {
        perror(path);
        exit(2);
    }
    VkShaderModuleCreateInfo module_info = {VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                            .codeSize = fread(code, 1, sizeof code, file),
                                            .pCode = code};
    fclose(file);
    VkComputePipelineCreateInfo info = {
        VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
        .flags = VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR,
        .stage = {VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                  .stage = VK_SHADER_STAGE_COMPUTE_BIT, .pName = "main"},
        .layout = layout};
    REQUIRE(vkCreateShaderModule(device, &module_info, NULL, &info.stage.module));
    VkPipeline pipeline = VK_NULL_HANDLE;
    vkCreateComputePipelines(device, VK_NULL_HANDLE, 1, &info, NULL, &pipeline);
    return pipeline;
}

static bool is_spill_statistic(const char* name) {
    if (strcmp(name, REGISTER_MOVE_STATISTIC) == 0) return false;
    for (size_t index = 0; index < sizeof SPILL_STATISTICS / sizeof *SPILL_STATISTICS; index++) {
        if (strcasestr(name, SPILL_STATISTICS[index])) return true;
    }
    return false;
}

// Returns whether the driver reports spill statistics for `pipeline`, and all of them are zero.
static bool check_spills(VkDevice device, VkPipeline pipeline, const char* path) {
    PFN_vkGetPipelineExecutableStatisticsKHR get_statistics =
        (void*)vkGetDeviceProcAddr(device, "vkGetPipelineExecutableStatisticsKHR");
    VkPipelineExecutableInfoKHR executable = {VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_INFO_KHR,
                                              .pipeline = pipeline};
    VkPipelineExecutableStatisticKHR statistics[MAX_STATISTICS] = {0};
    uint32_t statistic_count = MAX_STATISTICS;
    for (uint32_t index = 0; index < statistic_count; index++) {
        statistics[index].sType = VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_STATISTIC_KHR;
    }
    REQUIRE(get_statistics(device, &executable, &statistic_count, statistics));

    bool has_spill_statistic = false;
    bool has_spills = false;
    for (uint32_t index = 0; index < statistic_count; index++) {
        const char* name = statistics[index].name;
        uint64_t value = statistics[index].value.u64;
        bool is_spill = is_spill_statistic(name) && value > 0;
        has_spill_statistic |= is_spill_statistic(name);
        has_spills |= is_spill;
        if (is_spill || getenv("VERBOSE")) printf("%s: %s: %" PRIu64 "\n", path, name, value);
    }
    if (!has_spill_statistic) printf("%s: the driver reports no spill statistic\n", path);
    return has_spill_statistic && !has_spills;
}

int main(int argc, char** argv) {
    VkPhysicalDevice adapter = find_adapter();
    VkDevice device = create_device(adapter);
    VkPipelineLayout layout = create_layout(device);
    int error_count = 0;
    for (int index = 1; index < argc; index++) {
        VkPipeline pipeline = compile_file(device, layout, argv[index]);
        if (!pipeline) printf("%s: compilation failed\n", argv[index]);
        error_count += !pipeline || !check_spills(device, pipeline, argv[index]);
    }
    VkPhysicalDeviceProperties properties;
    vkGetPhysicalDeviceProperties(adapter, &properties);
    printf("%s: %d shaders, %d failed\n", properties.deviceName, argc - 1, error_count);
    return error_count > 0;
}

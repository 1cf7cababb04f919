// Replaces the driver's PTX compiler. The first line of a module names its source file and defines,
// and that source is compiled for the host. SIM_KERNEL_DIRECTORY also caches the results.
#pragma once
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cstdlib>
#include <sstream>
#include <string>

// A misaligned access traps, as it does on a GPU.
constexpr const char* COMPILE_COMMAND =
    "c++ -x c++ -std=c++17 -O1 -w -march=native -fno-strict-aliasing -shared -fPIC "
    "-fsanitize=alignment -fsanitize-undefined-trap-on-error";

// Returns `FILE TARGET DEFINE...`, which follows `// HASH ` on the first line of `ptx`.
inline std::string parse_module_name(const std::string& ptx) {
    size_t start = ptx.find(' ', sizeof "// " - 1) + 1;
    return ptx.substr(start, ptx.find('\n') - start);
}

// Returns the loaded library, or null if the source does not compile.
inline void* compile_for_host(const std::string& module_name) {
    const char* directory = getenv("SIM_KERNEL_DIRECTORY");
    if (!directory) return nullptr;
    std::istringstream words(module_name);
    std::string file, target;
    words >> file >> target;
    std::string command = std::string(COMPILE_COMMAND) + " " + file;
    for (std::string define; words >> define;) {
        command += " -D" + define;
    }
    // Targets differ only in intrinsics.cuh, so they share a library.
    std::string name = std::to_string(std::hash<std::string>()(command)) + ".so";
    std::string path = std::string(directory) + "/" + name;
    command = "cd \"$SIM_KERNEL_DIRECTORY\" && " + command + " -o " + name + ".part && mv " + name +
              ".part " + name;

    // Several test processes may need the same library concurrently.
    int lock = open((path + ".lock").c_str(), O_CREAT | O_WRONLY | O_CLOEXEC, 0644);
    flock(lock, LOCK_EX);
    bool exists = access(path.c_str(), F_OK) == 0 || system(command.c_str()) == 0;
    close(lock);
    return exists ? dlopen(path.c_str(), RTLD_NOW) : nullptr;
}

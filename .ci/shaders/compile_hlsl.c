// Usage: compile_hlsl.exe fxc|dxc FILE...
// Compiles each HLSL file with the options that wgpu uses. Exits with 1 on any error.

#include <d3dcompiler.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <windows.h>

enum {
    MAX_SOURCE_BYTES = 1 << 20
};

// The parts of dxcapi.h that are used here. MinGW does not have that header.
static const GUID CLSID_DxcCompiler = {
    0x73e22d93, 0xe6ce, 0x47f3, {0xb5, 0xbf, 0xf0, 0x66, 0x4f, 0x39, 0xc1, 0xb0}};
static const GUID IID_IDxcCompiler3 = {
    0x228b4687, 0x5a6a, 0x4730, {0x90, 0x0c, 0x97, 0x02, 0xb2, 0x20, 0x3f, 0x54}};
static const GUID IID_IDxcResult = {
    0x58346cda, 0xdde7, 0x4497, {0x94, 0x61, 0x6f, 0x87, 0xaf, 0x5e, 0x06, 0x59}};

typedef struct {
    const void* data;
    SIZE_T size;
    UINT encoding;
} DxcBuffer;

typedef struct {
    struct {
        void* iunknown[3];
        HRESULT (*GetStatus)(void* self, HRESULT* status);
        void* GetResult;
        // IDxcBlob has the layout of ID3DBlob.
        HRESULT (*GetErrorBuffer)(void* self, ID3DBlob** errors);
    }* vtable;
} IDxcResult;

typedef struct {
    struct {
        void* iunknown[3];
        HRESULT (*Compile)(void* self, const DxcBuffer* source, LPCWSTR* arguments, UINT32 count,
                           void* include_handler, const GUID* iid, IDxcResult** result);
    }* vtable;
} IDxcCompiler3;

typedef HRESULT (*DxcCreateInstanceProc)(const GUID* clsid, const GUID* iid, IDxcCompiler3**);

static void* load_function(const char* library, const char* name) {
    void* function = (void*)GetProcAddress(LoadLibraryA(library), name);
    if (!function) {
        fprintf(stderr, "cannot load %s from %s\n", name, library);
        exit(2);
    }
    return function;
}

static HRESULT compile_with_fxc(const char* source, size_t size, ID3DBlob** errors) {
    pD3DCompile compile = load_function("d3dcompiler_47.dll", "D3DCompile");
    ID3DBlob* bytecode;
    return compile(source, size, NULL, NULL, NULL, "main", "cs_5_1", D3DCOMPILE_ENABLE_STRICTNESS,
                   0, &bytecode, errors);
}

static HRESULT compile_with_dxc(const char* source, size_t size, ID3DBlob** errors) {
    DxcCreateInstanceProc create_instance = load_function("dxcompiler.dll", "DxcCreateInstance");
    LPCWSTR arguments[] = {L"-E",           L"main", L"-T",
                           L"cs_6_2",       L"-HV",  L"2018",
                           L"-no-warnings", L"-Ges", L"-enable-16bit-types"};
    DxcBuffer buffer = {source, size, CP_UTF8};
    IDxcCompiler3* compiler;
    IDxcResult* result;
    HRESULT status = create_instance(&CLSID_DxcCompiler, &IID_IDxcCompiler3, &compiler);
    if (FAILED(status)) return status;
    status = compiler->vtable->Compile(compiler, &buffer, arguments, ARRAYSIZE(arguments), NULL,
                                       &IID_IDxcResult, &result);
    if (FAILED(status)) return status;
    result->vtable->GetStatus(result, &status);
    result->vtable->GetErrorBuffer(result, errors);
    return status;
}

static bool compile_file(const char* compiler_name, const char* path) {
    static char source[MAX_SOURCE_BYTES];
    FILE* file = fopen(path, "rb");
    if (!file) {
        perror(path);
        return false;
    }
    size_t size = fread(source, 1, sizeof source, file);
    fclose(file);

    ID3DBlob* errors = NULL;
    HRESULT status = strcmp(compiler_name, "fxc") == 0 ? compile_with_fxc(source, size, &errors)
                                                       : compile_with_dxc(source, size, &errors);
    if (SUCCEEDED(status)) return true;
    fprintf(stderr, "%s: error 0x%08lx\n", path, status);
    if (errors) {
        fwrite(errors->lpVtbl->GetBufferPointer(errors), 1, errors->lpVtbl->GetBufferSize(errors),
               stderr);
    }
    return false;
}

int main(int argc, char** argv) {
    if (argc < 3) return 2;
    int error_count = 0;
    for (int index = 2; index < argc; index++) {
        error_count += !compile_file(argv[1], argv[index]);
    }
    printf("%s: %d shaders, %d failed\n", argv[1], argc - 2, error_count);
    return error_count > 0;
}

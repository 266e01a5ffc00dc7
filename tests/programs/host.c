/* A host on the C API that each wheel of Wasmtime holds, for processors that have no Python here.
 *
 *   host compile IN OUT [winch]
 *   host run CWASM [EXPORT:ARGUMENT...]
 *
 * With no export, `run` starts a WASI command in this folder, or only instantiates a component. The wheels
 * have no headers, so what is needed of them is declared here. */
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct { size_t size; char *data; } bytes;
typedef struct { size_t size; void **data; } frames;
/* Large enough for an instance, an export or a value of any release. */
typedef struct { uint8_t kind; _Alignas(8) union { int32_t i32; uint8_t any[64]; } of; } handle;
enum { STRATEGY_WINCH = 2 };

void *wasm_config_new(), *wasm_engine_new_with_config(), *wasmtime_store_new(), *wasmtime_store_context();
void *wasmtime_module_new(), *wasmtime_module_serialize(), *wasmtime_module_deserialize(), *wasmtime_wat2wasm();
void *wasmtime_component_new(), *wasmtime_component_serialize(), *wasmtime_component_deserialize();
void *wasmtime_component_linker_new(), *wasmtime_component_linker_instantiate();
void *wasmtime_linker_new(), *wasmtime_linker_define_wasi(), *wasmtime_linker_instantiate();
void *wasmtime_linker_define_func(), *wasm_functype_new(), *wasmtime_func_call();
void *wasi_config_new(), *wasmtime_context_set_wasi(), *wasmtime_caller_context(), *wasmtime_context_gc();
void wasi_config_inherit_stdin(), wasi_config_inherit_stdout(), wasmtime_error_message(), wasm_trap_trace();
void wasmtime_config_wasm_gc_set(), wasmtime_config_wasm_function_references_set(), wasmtime_config_strategy_set();
void wasmtime_config_wasm_exceptions_set() __attribute__((weak));
bool wasmtime_instance_export_get(), wasmtime_trap_code(), wasmtime_error_exit_status();
uint32_t wasm_frame_func_index();
size_t wasm_frame_module_offset();

static void check(void *error) {
    bytes message;
    int status;
    if (!error) return;
    if (wasmtime_error_exit_status(error, &status)) exit(status);
    wasmtime_error_message(error, &message);
    printf("error: %.*s\n", (int)message.size, message.data);
    exit(1);
}

static bytes read_file(const char *path) {
    FILE *file = fopen(path, "rb");
    fseek(file, 0, SEEK_END);
    bytes contents = {ftell(file), NULL};
    rewind(file);
    contents.data = malloc(contents.size);
    contents.size = fread(contents.data, 1, contents.size, file);
    return contents;
}

static void compile(void *engine, bytes wasm, const char *output) {
    void *code;
    bytes cwasm;
    if (wasm.data[0]) check(wasmtime_wat2wasm(wasm.data, wasm.size, &wasm));
    bool is_component = wasm.data[6];
    check((is_component ? wasmtime_component_new : wasmtime_module_new)(engine, wasm.data, wasm.size, &code));
    check((is_component ? wasmtime_component_serialize : wasmtime_module_serialize)(code, &cwasm));
    fwrite(cwasm.data, 1, cwasm.size, fopen(output, "wb"));
}

static void *collect(void *environment, void *caller) {
    wasmtime_context_gc(wasmtime_caller_context(caller));
    return NULL;
}

static void call(void *context, handle *instance, char *name) {
    char *argument = strchr(name, ':');
    size_t count = argument != NULL;
    handle function, value = {0}, result = {0};
    void *trap = NULL;
    if (argument) {
        *argument = 0;
        value.of.i32 = atoi(argument + 1);
    }
    if (!wasmtime_instance_export_get(context, instance, name, strlen(name), &function)) exit(2);
    check(wasmtime_func_call(context, &function.of, &value, count, &result, count, &trap));
    printf("%s %d", name, result.of.i32);
    if (trap) {
        uint8_t code = 255;
        frames trace;
        wasmtime_trap_code(trap, &code);
        wasm_trap_trace(trap, &trace);
        printf(" trap %d", code);
        for (size_t at = 0; at < trace.size && at < 20; at++)
            printf(" %u@%zu", wasm_frame_func_index(trace.data[at]), wasm_frame_module_offset(trace.data[at]));
    }
    puts("");
}

static void run(void *engine, bytes cwasm, char **calls) {
    void *context = wasmtime_store_context(wasmtime_store_new(engine, NULL, NULL));
    void *code, *trap = NULL;
    handle instance;
    if (cwasm.data[48] & 2) {
        check(wasmtime_component_deserialize(engine, cwasm.data, cwasm.size, &code));
        check(wasmtime_component_linker_instantiate(wasmtime_component_linker_new(engine), context, code, &instance));
        puts("instantiated");
        return;
    }
    void *linker = wasmtime_linker_new(engine), *wasi = wasi_config_new();
    frames none = {0};
    wasi_config_inherit_stdin(wasi);
    wasi_config_inherit_stdout(wasi);
    check(wasmtime_context_set_wasi(context, wasi));
    check(wasmtime_linker_define_wasi(linker));
    check(wasmtime_linker_define_func(linker, "host", 4L, "collect", 7L, wasm_functype_new(&none, &none), collect, NULL, NULL));
    check(wasmtime_module_deserialize(engine, cwasm.data, cwasm.size, &code));
    check(wasmtime_linker_instantiate(linker, context, code, &instance, &trap));
    if (trap) exit(3);
    if (!*calls) call(context, &instance, "_start");
    while (*calls) call(context, &instance, *calls++);
}

int main(int argc, char **argv) {
    void *config = wasm_config_new();
    if (!strcmp(argv[argc - 1], "winch")) {
        wasmtime_config_strategy_set(config, STRATEGY_WINCH);
    } else {
        wasmtime_config_wasm_function_references_set(config, true);
        wasmtime_config_wasm_gc_set(config, true);
        if (wasmtime_config_wasm_exceptions_set) wasmtime_config_wasm_exceptions_set(config, true);
    }
    void *engine = wasm_engine_new_with_config(config);
    if (!strcmp(argv[1], "compile")) compile(engine, read_file(argv[2]), argv[3]);
    else run(engine, read_file(argv[2]), argv + 3);
}

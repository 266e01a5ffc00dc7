"""A host that knows nothing of codealign, on whichever Wasmtime is on PYTHONPATH.

host.py compile IN OUT [SETTING=VALUE...]    Wasm or WAT to a .cwasm
host.py run CWASM [SETTING=VALUE...] [EXPORT:ARGUMENT...]

With no export, `run` starts a WASI command in this folder. It prints each result, or the trap with its frames.
"""

import sys

import wasmtime


def make_engine(settings):
    config = wasmtime.Config()
    for name, value in (setting.split("=") for setting in settings):
        if name.startswith("cranelift."):
            config.cranelift_flag_set(name.removeprefix("cranelift."), value)
        else:
            assert hasattr(wasmtime.Config, name), name
            setattr(config, name, {"y": True, "n": False}.get(value, int(value) if value.isdigit() else value))
    return wasmtime.Engine(config)


def is_component(wasm):
    return wasm[4:8] == b"\x0d\x00\x01\x00"


def compile_file(engine, source, output):
    with open(source, "rb") as file:
        wasm = file.read()
    if not wasm.startswith(b"\0asm"):
        wasm = bytes(wasmtime.wat2wasm(wasm))
    if is_component(wasm):
        from wasmtime.component import Component

        code = Component(engine, wasm)
    else:
        code = wasmtime.Module(engine, wasm)
    with open(output, "wb") as file:
        file.write(code.serialize())


def instantiate(engine, store, cwasm):
    """Returns a function that finds an export by its name."""
    with open(cwasm, "rb") as file:
        is_a_component = file.read(49)[48] & 2
    if is_a_component:
        from wasmtime import component

        instance = component.Linker(engine).instantiate(store, component.Component.deserialize_file(engine, cwasm))
        return lambda name: instance.get_func(store, name)
    linker = wasmtime.Linker(engine)
    linker.define_wasi()
    nothing = wasmtime.FuncType([], [])
    linker.define_func("host", "collect", nothing, store.gc)
    linker.define_func("bench", "start", nothing, lambda: None)
    linker.define_func("bench", "end", nothing, lambda: None)
    return linker.instantiate(store, wasmtime.Module.deserialize_file(engine, cwasm)).exports(store).get


def run(engine, cwasm, settings, calls):
    store = wasmtime.Store(engine)
    wasi = wasmtime.WasiConfig()
    wasi.inherit_stdin()
    wasi.inherit_stdout()
    wasi.preopen_dir(".", ".")
    store.set_wasi(wasi)
    store.set_epoch_deadline(1)
    has_fuel = "consume_fuel=y" in settings
    if has_fuel:
        store.set_fuel(1 << 60)
    export = instantiate(engine, store, cwasm)
    for name, *arguments in (call.split(":") for call in calls or ["_start"]):
        try:
            print(name, export(name)(store, *map(int, arguments)), flush=True)
        except wasmtime.ExitTrap as exit_trap:
            print(name, "exits with", exit_trap.code, flush=True)
        except wasmtime.Trap as trap:
            frames = [(frame.func_index, frame.func_name, frame.module_offset) for frame in trap.frames]
            print(name, trap.trap_code, len(frames), frames[:20], flush=True)
        except wasmtime.WasmtimeError as error:
            print(name, error, flush=True)
    if has_fuel:
        print("fuel used:", (1 << 60) - store.get_fuel())


def main():
    command, path, *rest = sys.argv[1:]
    settings = [word for word in rest if "=" in word]
    others = [word for word in rest if "=" not in word]
    if command == "compile":
        compile_file(make_engine(settings), path, others[0])
    else:
        run(make_engine(settings), path, settings, others)


main()

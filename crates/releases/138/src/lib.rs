//! The crates of Cranelift 0.138 that codealign's features ask for.

#[cfg(feature = "jit")]
pub use cranelift_jit;
#[cfg(feature = "object")]
pub use cranelift_object;
#[cfg(feature = "unwinder")]
pub use wasmtime_unwinder;
#[cfg(feature = "codegen")]
pub use {cranelift_codegen, cranelift_module};

/// Always fails, since there is no `cranelift-reader` of this release to depend on.
#[cfg(feature = "object")]
pub fn parse_functions(_: &str) -> Result<Vec<cranelift_codegen::ir::Function>, &'static str> {
    Err("Cranelift 0.138 has no reader")
}

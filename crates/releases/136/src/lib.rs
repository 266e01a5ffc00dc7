//! The crates of Cranelift 0.136 that codealign's features ask for.

#[cfg(feature = "jit")]
pub use cranelift_jit;
#[cfg(feature = "unwinder")]
pub use wasmtime_unwinder;
#[cfg(feature = "codegen")]
pub use {cranelift_codegen, cranelift_module};
#[cfg(feature = "object")]
pub use {cranelift_object, cranelift_reader::parse_functions};

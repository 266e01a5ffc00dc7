//! The sizes past which a function is refused.

/// The largest function that the pass takes.
pub const MAX_FUNCTION_BYTES: u32 = 32 << 20;
/// The largest that padding may make one function.
pub const MAX_OUTPUT_BYTES: u32 = 512 << 20;

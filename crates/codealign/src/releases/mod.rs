//! The releases of Cranelift that we take, and all that differs between them.
//!
//! The code in `cranelift/` and `object/` is written once, and is built once for each release whose feature is on. It
//! gets that release's crates as `crates`, and its ways as `release`, from one of the `since_` files here. Its ways of
//! writing objects are `object_release`, from an `object_` file. The other files are what several of those share.

#![allow(
    clippy::duplicate_mod,
    reason = "each release builds the same files against its own crates"
)]

/// For Cranelift 0.123.
#[cfg(feature = "cranelift-123")]
#[path = "."]
pub mod cranelift_123 {
    #[doc(hidden)]
    pub use codealign_cranelift_123 as crates;
    #[path = "../cranelift/mod.rs"]
    mod cranelift;
    #[cfg(feature = "object")]
    #[path = "../object/mod.rs"]
    mod object;
    #[cfg(feature = "object")]
    #[path = "object_37.rs"]
    mod object_release;
    #[path = "since_123.rs"]
    mod release;
    pub use cranelift::*;
}

/// For Cranelift 0.133.
#[cfg(feature = "cranelift-133")]
#[path = "."]
pub mod cranelift_133 {
    #[doc(hidden)]
    pub use codealign_cranelift_133 as crates;
    #[path = "../cranelift/mod.rs"]
    mod cranelift;
    #[cfg(feature = "object")]
    #[path = "../object/mod.rs"]
    mod object;
    #[cfg(feature = "object")]
    #[path = "object_39.rs"]
    mod object_release;
    #[path = "since_133.rs"]
    mod release;
    pub use cranelift::*;
}

/// For Cranelift 0.134.
#[cfg(feature = "cranelift-134")]
#[path = "."]
pub mod cranelift_134 {
    #[doc(hidden)]
    pub use codealign_cranelift_134 as crates;
    #[path = "../cranelift/mod.rs"]
    mod cranelift;
    #[cfg(feature = "object")]
    #[path = "../object/mod.rs"]
    mod object;
    #[cfg(feature = "object")]
    #[path = "object_39.rs"]
    mod object_release;
    #[path = "since_133.rs"]
    mod release;
    pub use cranelift::*;
}

/// For Cranelift 0.135.
#[cfg(feature = "cranelift-135")]
#[path = "."]
pub mod cranelift_135 {
    #[doc(hidden)]
    pub use codealign_cranelift_135 as crates;
    #[path = "../cranelift/mod.rs"]
    mod cranelift;
    #[cfg(feature = "object")]
    #[path = "../object/mod.rs"]
    mod object;
    #[cfg(feature = "object")]
    #[path = "object_39.rs"]
    mod object_release;
    #[path = "since_133.rs"]
    mod release;
    pub use cranelift::*;
    #[cfg(feature = "object")]
    #[doc(hidden)]
    pub use object::eh_frame::write_eh_frame;
}

/// For Cranelift 0.136.
#[cfg(feature = "cranelift-136")]
#[path = "."]
pub mod cranelift_136 {
    #[doc(hidden)]
    pub use codealign_cranelift_136 as crates;
    #[path = "../cranelift/mod.rs"]
    mod cranelift;
    #[cfg(feature = "object")]
    #[path = "../object/mod.rs"]
    mod object;
    #[cfg(feature = "object")]
    #[path = "object_40.rs"]
    mod object_release;
    #[path = "since_133.rs"]
    mod release;
    pub use cranelift::*;
}

/// For Cranelift 0.137.
#[cfg(feature = "cranelift-137")]
#[path = "."]
pub mod cranelift_137 {
    #[doc(hidden)]
    pub use codealign_cranelift_137 as crates;
    #[path = "../cranelift/mod.rs"]
    mod cranelift;
    #[cfg(feature = "object")]
    #[path = "../object/mod.rs"]
    mod object;
    #[cfg(feature = "object")]
    #[path = "object_40.rs"]
    mod object_release;
    #[path = "since_137.rs"]
    mod release;
    pub use cranelift::*;
}

/// For Cranelift 0.138.
#[cfg(feature = "cranelift-138")]
#[path = "."]
pub mod cranelift_138 {
    #[doc(hidden)]
    pub use codealign_cranelift_138 as crates;
    #[path = "../cranelift/mod.rs"]
    mod cranelift;
    #[cfg(feature = "object")]
    #[path = "../object/mod.rs"]
    mod object;
    #[cfg(feature = "object")]
    #[path = "object_40.rs"]
    mod object_release;
    #[path = "since_138.rs"]
    mod release;
    pub use cranelift::*;
}

/// For Cranelift 0.139.
#[cfg(feature = "cranelift-139")]
#[path = "."]
pub mod cranelift_139 {
    #[doc(hidden)]
    pub use codealign_cranelift_139 as crates;
    #[path = "../cranelift/mod.rs"]
    mod cranelift;
    #[path = "since_139.rs"]
    mod release;
    pub use cranelift::*;
}

// The plain names are those of 0.135 if that is on, and otherwise those of the newest that is.
cfg_select! {
    feature = "cranelift-135" => { pub use cranelift_135::*; }
    feature = "cranelift-139" => { pub use cranelift_139::*; }
    feature = "cranelift-138" => { pub use cranelift_138::*; }
    feature = "cranelift-137" => { pub use cranelift_137::*; }
    feature = "cranelift-136" => { pub use cranelift_136::*; }
    feature = "cranelift-134" => { pub use cranelift_134::*; }
    feature = "cranelift-133" => { pub use cranelift_133::*; }
    feature = "cranelift-123" => { pub use cranelift_123::*; }
    feature = "wasmtime" => {}
    _ => {
        compile_error!(
            "codealign needs a feature that names your release of Cranelift: `cranelift-123`, or one of `cranelift-133` to `cranelift-139`. The default is `cranelift-135`"
        );
    }
}

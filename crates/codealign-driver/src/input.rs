//! Reads a `.clif`, `.wasm`, `.wat` or `.cwasm` file.

use anyhow::{Context, Result, bail, ensure};
use std::io::Read;
use std::path::{Path, PathBuf};

/// The largest file that is read. Wasm's own limit on a module is 1 GiB.
const MAX_BYTES: u64 = 1 << 30;

/// A program to compile.
#[derive(Clone, Debug)]
pub struct Input {
    /// Where it came from; `-` for standard input.
    pub path: PathBuf,
    /// What it holds.
    pub source: Source,
}

/// The contents of an [`Input`].
#[derive(Clone, Debug)]
pub enum Source {
    /// Cranelift IR, as text. It is parsed for a target, whose C convention is the default.
    Clif(String),
    /// A Wasm module or component, in binary.
    Wasm(Vec<u8>),
    /// One that some Wasmtime has compiled.
    Cwasm(Vec<u8>),
}

impl Input {
    /// Reads `path`, or standard input for `-`.
    pub fn load(path: &Path) -> Result<Self> {
        Self::from_bytes(path, Self::read(path)?)
    }

    /// The bytes of `path`, or of standard input for `-`.
    pub fn read(path: &Path) -> Result<Vec<u8>> {
        let ensure_fits = |len: u64| {
            ensure!(
                len <= MAX_BYTES,
                "{}: over the limit of {} GiB",
                path.display(),
                MAX_BYTES >> 30
            );
            Ok(())
        };
        let mut bytes = Vec::new();
        let read = if path == "-" {
            std::io::stdin().take(MAX_BYTES + 1).read_to_end(&mut bytes)
        } else {
            // A pipe has no length, so the limit is applied to what is read too.
            ensure_fits(path.metadata().map_or(0, |file| file.len()))?;
            std::fs::File::open(path)
                .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        };
        read.with_context(|| path.display().to_string())?;
        ensure_fits(bytes.len() as u64)?;
        Ok(bytes)
    }

    /// The same as text, in UTF-8 unless a byte-order mark says otherwise.
    pub fn read_text(path: &Path) -> Result<String> {
        Ok(encoding_rs::UTF_8.decode(&Self::read(path)?).0.into_owned())
    }

    /// An input with these contents, which decide its kind.
    pub fn from_bytes(path: &Path, bytes: Vec<u8>) -> Result<Self> {
        let source = Source::new(bytes).with_context(|| path.display().to_string())?;
        Ok(Self { path: path.to_owned(), source })
    }

    /// Runs `work`, and puts the input's path before any error or panic.
    pub fn in_context<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        without_panics(work).with_context(|| self.path.display().to_string())
    }
}

/// Runs `work`, and makes an error of a panic. Cranelift panics on some valid IR that it
/// cannot compile, and to a user that is a fact about their file.
pub fn without_panics<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let message = panic
            .downcast_ref::<String>()
            .map(String::as_str)
            .or(panic.downcast_ref::<&str>().copied());
        bail!("internal error: {}", message.unwrap_or("no message"))
    })
}

impl Source {
    fn new(bytes: Vec<u8>) -> Result<Self> {
        if bytes.starts_with(b"\0asm") {
            return Ok(Self::Wasm(bytes));
        }
        if codealign_cwasm::is_cwasm(&bytes) {
            return Ok(Self::Cwasm(bytes));
        }
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        if text.contains('\0') {
            bail!("not CLIF, Wasm, WAT or a .cwasm");
        }
        if wat::Detect::from_bytes(text.as_bytes()).is_wasm() {
            // The library's message draws the line below a first that says what and where.
            let one_line = |error: wat::Error| {
                anyhow::anyhow!(
                    "{}",
                    error
                        .to_string()
                        .lines()
                        .take(2)
                        .map(str::trim)
                        .collect::<Vec<_>>()
                        .join(" ")
                        .replace("--> <anon>:", "at ")
                )
            };
            return wat::parse_str(&text).map(Self::Wasm).map_err(one_line);
        }
        // A comment ends only at a line feed, and would take the rest of the file with it.
        Ok(Self::Clif(text.replace("\r\n", "\n").replace('\r', "\n")))
    }
}

//! Which compiler made a file, and the flags that it has for alignment.

use codealign_core::{Arch, Cause, Rules, Setting};
use object::{Object, ObjectSection};

/// A compiler.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Producer {
    /// Cranelift, which takes our own flags.
    Cranelift,
    /// GCC.
    Gcc,
    /// Clang.
    Clang,
    /// rustc.
    Rustc,
    /// Go's own compiler.
    Go,
    /// The file does not say.
    Unknown,
}

impl std::fmt::Display for Producer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Cranelift => "Cranelift",
            Self::Gcc => "GCC",
            Self::Clang => "Clang",
            Self::Rustc => "rustc",
            Self::Go => "Go",
            Self::Unknown => "its compiler",
        })
    }
}

impl Producer {
    /// The compiler of `file`. Nearly every program has some start-up code from GCC, so any other comes first.
    pub fn of(file: &object::File) -> Self {
        let data = |name| file.section_by_name(name).and_then(|it| it.data().ok());
        let has = |name, text: &str| {
            data(name).is_some_and(|bytes| memchr::memmem::find(bytes, text.as_bytes()).is_some())
        };
        let go_sections = [".go.buildinfo", ".gopclntab", "__gopclntab"];
        if crate::extents::is_cwasm(file) {
            Self::Cranelift
        } else if go_sections.into_iter().any(|name| data(name).is_some()) {
            Self::Go
        } else if has(".comment", "rustc version") {
            Self::Rustc
        } else if has(".comment", "clang version") {
            Self::Clang
        } else if has(".comment", "GCC: ") {
            Self::Gcc
        } else if [".rodata", "__const", ".rdata"].into_iter().any(|name| has(name, "/rustc/")) {
            // Distributions strip the comment, but a panic's message names the standard library's source.
            Self::Rustc
        } else {
            Self::Unknown
        }
    }

    /// The flag that takes away most of the padding for `cause`.
    pub fn flag_for_less(self, cause: Cause, arch: Arch) -> Option<&'static str> {
        Some(match (self, cause) {
            (Self::Go, Cause::Function) if arch != Arch::X86_64 => return None,
            (Self::Cranelift | Self::Gcc, Cause::Function) => "-fno-align-functions",
            (Self::Cranelift | Self::Gcc, Cause::Loop) => "-fno-align-loops",
            (Self::Cranelift | Self::Gcc, Cause::JumpTarget) => "-fno-align-jumps",
            (Self::Clang, Cause::Function) => "-mllvm -align-all-functions=2",
            (Self::Clang, Cause::Loop) => "-falign-loops=1",
            (Self::Rustc, Cause::Function) => "-Cllvm-args=-align-all-functions=2",
            (Self::Rustc, Cause::Loop) => "-Cllvm-args=-max-bytes-for-alignment=1",
            (Self::Go, Cause::Function) => "-ldflags=-funcalign=16 (from Go 1.25)",
            _ => return None,
        })
    }

    /// The flag that makes fewer inner loops cross a line.
    pub fn flag_for_fewer_crossings(self, arch: Arch) -> Option<&'static str> {
        match (self, arch) {
            (Self::Cranelift, _) => Some("-ffit-loops"),
            (Self::Gcc | Self::Clang, _) => Some("-falign-loops=64"),
            (Self::Rustc, Arch::X86_64) => {
                Some("-Cllvm-args=-x86-experimental-pref-innermost-loop-alignment=6")
            }
            (Self::Rustc, _) => Some("-Cllvm-args=-align-loops=64"),
            _ => None,
        }
    }

    /// Where it would decide otherwise than a what-if under `rules`, which aligns every block of a kind.
    pub fn caveat(self, rules: &Rules) -> Option<String> {
        let asks = |is_wanted: fn(Setting) -> bool| {
            rules.requests().iter().any(|it| is_wanted(it.setting))
        };
        let of_blocks = match self {
            Self::Cranelift => return None,
            Self::Gcc => {
                "GCC aligns only the loops and jump targets that it guesses to be hot, so a rebuild will have less padding and more crossings"
            }
            Self::Clang | Self::Rustc => {
                "LLVM aligns no loop that it guesses to be cold or is mostly fallen into, so a rebuild may have more crossings"
            }
            Self::Go => "Go has no flag for loops or jump targets",
            Self::Unknown => {
                "a compiler aligns only the blocks that it guesses to be hot, so a rebuild may have more crossings"
            }
        };
        let is_fitted = rules
            .explanations()
            .iter()
            .any(|it| it.setting == Some(Setting::Fit) && it.value != "none");
        let caveats = [
    is_fitted.then(|| format!("{self} cannot fit loops to lines, so this shows only what fitting would cost")),
    asks(|it| !it.is_for_functions()).then(|| of_blocks.into()),
    asks(|it| it == Setting::Prefalign).then(|| match self {
        Self::Rustc | Self::Go => format!("{self} has no flag that aligns functions by their size"),
        _ => format!("{self} has no such flag: compile with -S, and give the result to `codealign compile`"),
    }),
    (self == Self::Gcc && asks(|it| it == Setting::Functions)).then(|| "GCC aligns no function that it guesses to be cold".into()),
];
        Some(Vec::from_iter(caveats.into_iter().flatten()).join("; ")).filter(|it| !it.is_empty())
    }

    /// The flags that a search starts from, and the changes that it then tries on the best of those.
    pub fn flags_to_try(self, arch: Arch) -> [Vec<&'static str>; 2] {
        let (starts, changes, for_x86): (&[_], &[_], &[_]) = match self {
            Self::Cranelift => (
                &[
                    "--preset=speed",
                    "--preset=fit",
                    "--preset=size",
                    "--preset=size -ffit-loops",
                    "--preset=size -malign-loops=5",
                    "--preset=size -malign-loops=6",
                    "--preset=gcc",
                    "--preset=ryujit",
                ],
                &[
                    "-malign-functions=6",
                    "-falign-jumps=64:16",
                    "-malign-jumps=5",
                    "-ffit-loops=32",
                    "-malign-loops=4",
                    "-mshort-branches",
                ],
                &["-felide-moves", "-mno-short-branches", "-mbranches-within-32B-boundaries"],
            ),
            Self::Gcc => (
                &[
                    "-falign-loops=32",
                    "-falign-loops=64",
                    "-falign-functions=32",
                    "-fno-align-functions -fno-align-loops -fno-align-jumps",
                ],
                &["-falign-functions=64", "-falign-jumps=32"],
                &["-Wa,-mbranches-within-32B-boundaries"],
            ),
            Self::Clang => (
                &[
                    "-falign-loops=32",
                    "-falign-loops=64",
                    "-falign-functions=32",
                    "-falign-loops=1",
                ],
                &["-falign-functions=64", "-mllvm -align-all-nofallthru-blocks=5"],
                &["-mbranches-within-32B-boundaries"],
            ),
            Self::Rustc => (
                &[
                    "-Cllvm-args=-align-loops=32",
                    "-Cllvm-args=-align-all-functions=5",
                    "-Cllvm-args=-align-all-functions=6",
                    "-Cllvm-args=-align-all-functions=2",
                ],
                &["-Cllvm-args=-align-all-nofallthru-blocks=5"],
                &[
                    "-Cllvm-args=-x86-experimental-pref-innermost-loop-alignment=6",
                    "-Cllvm-args=-x86-branches-within-32B-boundaries",
                ],
            ),
            Self::Go | Self::Unknown => (&[], &[], &[]),
        };
        [starts.to_vec(), [changes, if arch == Arch::X86_64 { for_x86 } else { &[] }].concat()]
    }
}

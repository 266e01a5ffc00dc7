//! How much of a native program its placements move.

use serde::{Deserialize, Serialize};

/// How finely a program's code can be moved.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Mobility {
    /// The project's sections that move apart from each other, and the functions in them.
    pub sections: usize,
    /// See `sections`.
    pub functions: usize,
    /// The size of all the sections that move.
    pub movable_bytes: u64,
    /// The size of all the code that the build linked.
    pub text_bytes: u64,
    /// Whether sections of data move too.
    pub moves_data: bool,
    /// Whether it is the toolchain that places the code, by `{seed}`.
    pub is_seeded: bool,
    /// Whether Go's compiler made it.
    pub is_go: bool,
    /// The project's programs and libraries that a run loads, but that the build did not make.
    pub unmoved: Vec<String>,
    /// Why there are no placements, if there are none.
    pub obstacle: Option<String>,
}

pub(super) const ADVICE_FOR_GO: &str = "Go's linker can place each function: put \
    -ldflags=-randlayout={seed} in --build, with Go 1.23 or later";

impl Mobility {
    /// Counts one more module.
    pub(super) fn add(&mut self, module: &Self) {
        self.moves_data = module.moves_data && (self.moves_data || self.text_bytes == 0);
        self.sections += module.sections;
        self.functions += module.functions;
        self.movable_bytes += module.movable_bytes;
        self.text_bytes += module.text_bytes;
    }
}

impl std::fmt::Display for Mobility {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { sections, functions, .. } = *self;
        if let Some(obstacle) = &self.obstacle {
            return write!(f, "its code cannot be moved: {obstacle}");
        }
        if self.is_seeded {
            f.write_str("its toolchain placed its code")?;
        } else {
            let data = if self.moves_data { "its data moved too" } else { "its data stayed put" };
            write!(f, "its {functions} functions were moved in {sections} sections, and {data}")?;
            if self.is_go {
                write!(f, ". {ADVICE_FOR_GO}")?;
            } else if functions > sections + sections / 4 {
                f.write_str(". -ffunction-sections would move each function by itself")?;
            }
        }
        if !self.unmoved.is_empty() {
            write!(f, ". Not moved, since the build did not make it: {}", self.unmoved.join(", "))?;
        }
        Ok(())
    }
}

//! Finds the places ahead of labels where padding could go. Only the assembler knows which labels are functions.

use super::statements::Statement;
use codealign_core::Arch;

/// A place ahead of one or more labels. Indices are of statements.
#[derive(Clone, Copy, Debug)]
pub(super) struct Opening {
    /// The statement that the padding goes ahead of.
    pub before: usize,
    /// The compiler's default directive.
    pub default: Option<usize>,
    /// Whether the text shows that what precedes is no prefix of the function.
    pub is_apart: bool,
}

const ALIGNMENTS: [&str; 3] = [".p2align", ".align", ".balign"];
/// Directives that stand ahead of a function, and put nothing in its section.
const DECLARATIONS: [&str; 17] = [
    ".globl",
    ".global",
    ".weak",
    ".local",
    ".hidden",
    ".protected",
    ".internal",
    ".type",
    ".ent",
    ".set",
    ".file",
    ".loc",
    ".arch",
    ".variant_pcs",
    ".symver",
    ".ident",
    ".cfi_sections",
];
/// After one of these, no code or data leads into the next function.
const BREAKS: [&str; 8] = [
    ".size",
    ".end",
    ".cfi_endproc",
    ".text",
    ".section",
    ".pushsection",
    ".previous",
    ".popsection",
];

/// Whether a compiler writes `directive` ahead of every function, unasked.
fn is_default(directive: &Statement, arch: Arch) -> bool {
    match arch {
        Arch::Alpha => directive.is(&[".align"]) && directive.operands == "4",
        // GCC's boundary for aarch64 depends on the processor, but no attribute gives a max skip.
        _ => {
            directive.is(&[".p2align"])
                && (directive.operand(0) == "4"
                    || (arch == Arch::Aarch64 && !directive.operand(2).is_empty()))
        }
    }
}

pub(super) fn find(statements: &[Statement], arch: Arch) -> Vec<Opening> {
    let mut openings = Vec::<Opening>::new();
    // What holds for the labels and the declarations since the last statement that is neither.
    let mut apart_from = Some(0);
    let mut default = None;
    let mut has_opening = false;
    for (index, statement) in statements.iter().enumerate() {
        if statement.is_label {
            let is_local =
                statement.head.starts_with(".L") || statement.head.parse::<u64>().is_ok();
            if !is_local && !std::mem::replace(&mut has_opening, true) {
                let before = apart_from.unwrap_or(index);
                openings.push(Opening { before, default, is_apart: apart_from.is_some() });
            }
        } else if statement.is(&ALIGNMENTS) {
            apart_from = Some(index + 1);
            has_opening = false;
            if is_default(statement, arch) {
                default = Some(index);
            }
        } else if !statement.is(&DECLARATIONS) {
            apart_from = statement.is(&BREAKS).then_some(index + 1);
            default = None;
            has_opening = false;
        }
    }
    openings
}

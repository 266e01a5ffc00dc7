//! Finds the functions of some assembly, and the place ahead of each where padding may go.

use super::statements::Statement;
use codealign_core::Arch;
use std::collections::HashMap;

/// Indices are of statements.
pub(super) struct Function<'a> {
    pub name: &'a str,
    /// The statement that its padding goes ahead of.
    pub opening: usize,
    /// The compiler's default directive.
    pub default: Option<usize>,
    /// Its `.size`, or on Alpha its `.end`.
    pub end: usize,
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

/// The functions that may be padded, and the names of those that may not.
pub(super) fn find<'a>(
    statements: &'a [Statement],
    arch: Arch,
) -> (Vec<Function<'a>>, Vec<&'a str>) {
    let once = || statements.iter().enumerate().filter(|(_, it)| !it.is_repeated);
    let is_function = |it: &Statement| {
        let kind = it.operands.rsplit([',', ' ', '\t']).next().unwrap_or_default();
        ["function", "gnu_indirect_function", "STT_FUNC", "STT_GNU_IFUNC"]
            .contains(&kind.trim_matches(['@', '%', '#', '"']))
    };
    let is_declaration =
        |it: &Statement| it.is(&[".ent"]) || (it.is(&[".type"]) && is_function(it));
    let name_in =
        |it: &'a Statement| it.operands.split([',', ' ', '\t']).next().unwrap_or_default();
    let mut ends: HashMap<_, _> =
        once().filter(|(_, it)| is_declaration(it)).map(|(_, it)| (name_in(it), None)).collect();
    for (index, end) in once().filter(|(_, it)| it.is(&[".size", ".end"])) {
        ends.entry(name_in(end)).and_modify(|known| *known = Some(index));
    }
    let (mut functions, mut others, mut open_until, mut previous) = (Vec::new(), Vec::new(), 0, "");
    for (label, name) in once()
        .filter(|(_, it)| it.is_label && ends.contains_key(it.head))
        .map(|(index, it)| (index, it.head))
    {
        // A second entry or a cold part lies within a function, and a type hash must touch its function.
        let is_apart =
            label >= open_until && ![name, previous].iter().any(|it| it.starts_with("__cfi_"));
        let end = ends[name].filter(|&end| end > label);
        (open_until, previous) = (open_until.max(end.unwrap_or(0)), name);
        let is_preamble =
            |it: &Statement| it.is_label || it.is(&ALIGNMENTS) || it.is(&DECLARATIONS);
        let start =
            statements[..label].iter().rposition(|it| !is_preamble(it)).map_or(0, |it| it + 1);
        let mut directives = (start..label).filter(|&it| statements[it].is(&ALIGNMENTS));
        let follows_break = start == 0 || statements[start - 1].is(&BREAKS);
        let opening =
            directives.clone().next_back().map(|last| last + 1).or(follows_break.then_some(start));
        match opening.zip(end) {
            _ if !is_apart => {}
            Some((opening, end)) => functions.push(Function {
                name,
                opening,
                default: directives.rfind(|&it| is_default(&statements[it], arch)),
                end,
            }),
            None => others.push(name),
        }
    }
    (functions, others)
}

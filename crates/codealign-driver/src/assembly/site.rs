//! A place whose alignment is ours to choose, and the directives that stand for it.

use super::openings::Opening;
use codealign_core::{Arch, Boundary, Extent, Fill, Request};
use std::fmt::Write;
use std::ops::Range;

/// The section in which a trial run of the assembler writes what it measured.
pub(super) const RECORDS: &str = ".codealign.sizes";
/// Numeric labels may be defined any number of times.
const BEFORE: u32 = 918_273_645;
const AFTER: u32 = BEFORE + 1;
/// The most visits that are told apart by one run of conditions.
const MOST_CASES: usize = 8;

/// One time that the assembler passed a site.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Visit {
    /// The boundaries asked for.
    pub requests: Vec<Request>,
    pub fill: Option<Fill>,
    /// The greatest size that the body has had in any trial, so that the search ends.
    pub size: i64,
    pub padding: i64,
}

pub(super) enum Wish {
    /// A `.prefalign`, with the expressions for its boundary and its end.
    Directive { log2: Vec<u8>, end: Vec<u8>, fill: Fill },
    /// The flags for whichever functions start here.
    Function(Opening),
}

pub(super) struct Site {
    pub line: usize,
    pub wish: Wish,
    pub visits: Vec<Visit>,
}

impl Visit {
    /// Each boundary, and its max skip.
    pub fn alignments(&self) -> Vec<(Boundary, Option<u32>)> {
        let size = u32::try_from(self.size).unwrap_or(u32::MAX);
        let resolve = |request: &Request| match request.extent {
            Extent::Proportional(_) => Some((request.boundary.min(Boundary::covering(size)), None)),
            // To the assembler, a max skip of 0 means no limit.
            Extent::Limited(_) => {
                let max_skip = request.max_skip.unwrap_or(u32::MAX).min(size.saturating_sub(1));
                (max_skip > 0).then_some((request.boundary, Some(max_skip)))
            }
            _ => (request.max_skip != Some(0)).then_some((request.boundary, request.max_skip)),
        };
        self.requests.iter().filter_map(resolve).collect()
    }

    fn directives(&self, arch: Arch, is_trial: bool) -> String {
        let mut statements = Vec::new();
        // The assembler has no directive for every pattern, and takes `0x90` for a wish for long NOPs.
        if let Some(fill) = self.fill.filter(|&fill| fill != Fill::Nop)
            && !is_trial
            && self.padding > 0
        {
            let len = self.padding as u32;
            let mut bytes = Vec::new();
            arch.write_fill(&mut bytes, fill, len.wrapping_neg(), len);
            let bytes: Vec<_> = bytes.iter().map(|byte| format!("{byte:#04x}")).collect();
            statements.push(format!(".byte {}", bytes.join(", ")));
        }
        for (boundary, max_skip) in self.alignments() {
            if boundary > Boundary::NONE {
                let max_skip = max_skip.map(|it| format!(",,{it}")).unwrap_or_default();
                statements.push(format!(".p2align {}{max_skip}", boundary.log2()));
            }
        }
        statements.join("; ")
    }
}

impl Site {
    /// The statements for the site with this `index`. A trial also measures it. The macros that they use are added
    /// to `macros`.
    pub fn write(&self, index: usize, arch: Arch, is_trial: bool, macros: &mut String) -> Vec<u8> {
        let texts: Vec<_> = self.visits.iter().map(|it| it.directives(arch, is_trial)).collect();
        let text = match texts.first() {
            Some(first) if texts.iter().any(|it| it != first) => {
                let count = format!(".Lcodealign.visits{index}");
                let choice = choose(index, &count, &texts, 0..texts.len(), macros);
                format!(".ifndef {count}; {count} = 0; .endif; {choice}; {count} = {count} + 1")
            }
            first => first.cloned().unwrap_or_default(),
        };
        if !is_trial {
            return text.into();
        }
        let measures = match &self.wish {
            Wish::Directive { log2, end, .. } => {
                [log2, &b", ("[..], end, format!(") - {AFTER}b").as_bytes()].concat()
            }
            // The relocation for this says where the site is.
            Wish::Function(_) => format!("0, {AFTER}b").into(),
        };
        let start = format!(
            "{BEFORE}: {text}; {AFTER}: .pushsection {RECORDS}, \"\"; .8byte {index}, {AFTER}b - {BEFORE}b, "
        );
        [start.as_bytes(), &measures, b"; .popsection"].concat()
    }
}

/// Statements that pick one of `texts` by the symbol `count`. The assembler reads a whole macro each time that it
/// is used, so a long list is halved by further macros, of which each visit reads only a few.
fn choose(
    site: usize,
    count: &str,
    texts: &[String],
    visits: Range<usize>,
    macros: &mut String,
) -> String {
    if visits.len() <= MOST_CASES {
        let case = |visit: usize| format!(".if {count} == {visit}; {}; .endif", texts[visit]);
        return Vec::from_iter(visits.map(case)).join("; ");
    }
    let middle = visits.start.midpoint(visits.end);
    let [earlier, later] = [visits.start..middle, middle..visits.end].map(|half| {
        let name = format!("codealign_site_{site}_visits_{}_to_{}", half.start, half.end);
        let body = choose(site, count, texts, half, macros);
        write!(macros, ".macro {name}; {body}; .endm; ").expect("a string takes any text");
        name
    });
    format!(".if {count} < {middle}; {earlier}; .else; {later}; .endif")
}

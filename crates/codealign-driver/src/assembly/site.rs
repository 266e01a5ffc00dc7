//! A place whose alignment is ours to choose, and the directives that stand for it.

use codealign_core::{Arch, Boundary, Extent, Fill, Request};

/// The section in which a trial run of the assembler writes what it measured.
pub(super) const RECORDS: &str = ".codealign.sizes";
/// Numeric labels may be defined any number of times.
const BEFORE: u32 = 918_273_645;
const AFTER: u32 = BEFORE + 1;

/// What the assembler measured, one time that it passed a site.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Visit {
    /// The first operand of `.prefalign`.
    pub log2: i64,
    /// The greatest size that the body has had in any trial, so that the search ends.
    pub size: i64,
    pub padding: i64,
}

pub(super) enum Wish {
    /// A `.prefalign`, with the expressions for its boundary and its end.
    Directive { log2: Vec<u8>, end: Vec<u8> },
    /// The flags for a function, and the symbol that holds its size.
    Function { requests: Vec<Request>, size: String },
}

pub(super) struct Site {
    pub line: usize,
    pub wish: Wish,
    pub fill: Fill,
    pub visits: Vec<Visit>,
}

impl Site {
    /// Each boundary, and its max skip.
    pub fn alignments(&self, visit: Visit) -> Vec<(Boundary, Option<u32>)> {
        let size = u32::try_from(visit.size).unwrap_or(u32::MAX);
        let resolve = |request: &Request| match request.extent {
            Extent::Proportional(_) => Some((request.boundary.min(Boundary::covering(size)), None)),
            // To the assembler, a max skip of 0 means no limit.
            Extent::Limited(_) => {
                Some(request.max_skip.unwrap_or(u32::MAX).min(size.saturating_sub(1)))
                    .filter(|&it| it > 0)
                    .map(|it| (request.boundary, Some(it)))
            }
            _ => (request.max_skip != Some(0)).then_some((request.boundary, request.max_skip)),
        };
        match &self.wish {
            Wish::Directive { .. } => vec![(Boundary::covering(size.min(1 << visit.log2)), None)],
            Wish::Function { requests, .. } => requests.iter().filter_map(resolve).collect(),
        }
    }

    /// The statements for the site with this `index`. A trial also measures it.
    pub fn write(&self, index: usize, arch: Arch, is_trial: bool) -> Vec<u8> {
        let texts: Vec<_> =
            self.visits.iter().map(|&visit| self.directives(visit, arch, is_trial)).collect();
        let text = match texts.first() {
            Some(first) if texts.iter().any(|it| it != first) => {
                let count = format!(".Lcodealign.visits{index}");
                let cases: String = (1..)
                    .zip(&texts)
                    .map(|(visit, text)| format!("; .if {count} == {visit}; {text}; .endif"))
                    .collect();
                format!(".ifndef {count}; {count} = 0; .endif; {count} = {count} + 1{cases}")
            }
            first => first.cloned().unwrap_or_default(),
        };
        if !is_trial {
            return text.into();
        }
        let measures = match &self.wish {
            Wish::Directive { log2, end } => {
                [log2, &b", ("[..], end, format!(") - {AFTER}b").as_bytes()].concat()
            }
            Wish::Function { size, .. } => format!("0, {size}").into(),
        };
        let start = format!(
            "{BEFORE}: {text}; {AFTER}: .pushsection {RECORDS}, \"\"; .8byte {index}, {AFTER}b - {BEFORE}b, "
        );
        [start.as_bytes(), &measures, b"; .popsection"].concat()
    }

    fn directives(&self, visit: Visit, arch: Arch, is_trial: bool) -> String {
        let (alignments, mut statements, mut bytes) =
            (self.alignments(visit), Vec::new(), Vec::new());
        // The assembler has no directive for every pattern, and takes `0x90` for a wish for long NOPs.
        if self.fill != Fill::Nop && !is_trial && visit.padding > 0 {
            arch.write_fill(
                &mut bytes,
                self.fill,
                (visit.padding as u32).wrapping_neg(),
                visit.padding as u32,
            );
            statements.push(format!(
                ".byte {}",
                Vec::from_iter(bytes.iter().map(|byte| format!("{byte:#04x}"))).join(", ")
            ));
        }
        for (boundary, max_skip) in alignments.into_iter().filter(|it| it.0 > Boundary::NONE) {
            statements.push(format!(
                ".p2align {}{}",
                boundary.log2(),
                max_skip.map(|it| format!(",,{it}")).unwrap_or_default()
            ));
        }
        statements.join("; ")
    }
}

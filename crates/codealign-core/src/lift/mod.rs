//! Takes assembled code back into machine blocks.
//!
//! Lifting has two steps. The *sweep* decodes the function from front to back, steps over
//! data, and notes each *site*: an instruction that ends a block or names a place. The
//! *cut* then splits the bytes at every site and target, and joins the pieces by edges.
//!
//! The hazard is to take data for code or the reverse, as either hides a distance that
//! padding would break. So the lifter refuses whatever it cannot explain, and the checker
//! proves its division of the bytes again from the control flow.

mod binary;
mod cut;
mod islands;

mod marks;
mod sweep;
mod table;

use crate::function::Function;
use crate::target::{Field, Flow, Role};
use crate::{Code, Error, Origin, Span};
use marks::Marks;
use std::ops::Range;

/// An instruction that ends a block or names a place in the function.
#[derive(Clone, Copy, Debug)]
struct Site {
    start: u32,
    end: u32,
    flow: Flow,
    role: Role,
    /// Its operand, unless that is relocated.
    target: Option<(Field, u32)>,
}

/// The lifter's working memory, reused from function to function.
#[derive(Debug, Default)]
pub(crate) struct Lifter {
    /// Data that is known before the sweep.
    known: Vec<Span>,
    sites: Vec<Site>,
    whole: Vec<Range<u32>>,
    /// Edges that no site shows, as in [`Code::edges`].
    indirect: Vec<(u32, u32)>,
    worklist: Vec<u32>,
    /// In a binary, each run of NOPs, and how control leaves the instruction before it.
    nop_runs: Vec<(Range<u32>, Flow)>,
    instructions: Marks,
    /// Fields that a linker will fill in.
    relocated: Marks,
    /// Places that control is sent to.
    targets: Marks,
    /// Places that an instruction reads or takes the address of.
    referenced: Marks,
    /// Those of them that are read.
    loaded: Marks,
    /// Places where a block starts.
    cuts: Marks,
    /// Where each branch that the JCC rule guards starts, with its fused partner.
    guarded: Vec<u32>,
    /// Those of them where no block would start otherwise.
    inner_cuts: Marks,
}

impl Lifter {
    /// With `guards`, each direct branch gets a block of its own, with its fused partner.
    pub fn lift(
        &mut self,
        code: &Code,
        guards: bool,
        function: &mut Function,
    ) -> Result<(), Error> {
        function.arch = code.arch;
        function.spans.clear();
        self.sites.clear();
        self.indirect.clone_from(&code.edges);
        self.whole.clone_from(&code.whole);
        self.known.clone_from(&code.spans);
        validate(code)?;
        self.find_islands(code)?;
        for marks in [
            &mut self.instructions,
            &mut self.relocated,
            &mut self.targets,
            &mut self.referenced,
            &mut self.loaded,
            &mut self.cuts,
        ] {
            marks.reset(code.len());
        }
        code.relocations
            .iter()
            .filter(|&&at| at < code.len())
            .for_each(|&at| self.relocated.insert(at));
        self.nop_runs.clear();
        self.sweep(code, &mut function.spans)?;
        function.orphans = 0;
        if code.origin != Origin::Compiler {
            self.find_padding(code, &mut function.spans);
            function.orphans = self.adopt_orphans(&function.spans);
        }
        self.cut(code, guards, function)
    }
}

/// Refuses facts that lie outside the function, so that later steps can index freely.
fn validate(code: &Code) -> Result<(), Error> {
    let mut end = 0;
    for Span { range, .. } in &code.spans {
        if range.start < end || range.end <= range.start {
            return Err(Error::Misplaced(range.start));
        }
        end = range.end;
    }
    let edges = code.edges.iter().flat_map(|&(from, to)| [from.wrapping_sub(1), to]);
    let inside =
        edges.chain(code.requests.iter().map(|&(at, _)| at)).map(|at| at.saturating_add(1));
    match inside.chain(code.labels.iter().copied()).chain([end]).find(|&at| at > code.len()) {
        Some(outside) => Err(Error::Misplaced(outside)),
        None => Ok(()),
    }
}

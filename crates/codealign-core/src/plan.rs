//! Turns rules into requests on pieces.

use crate::boundary::Boundary;
use crate::cfg::{Cfg, Joint};
use crate::code::DataKind;
use crate::error::Error;
use crate::ids::{SourceOffset, refill};
use crate::policy::{Fitting, Peer, Rules};
use crate::report::Cause;
use crate::request::{Extent, Request, Setting};
use crate::sequence::{LoopSpans, Sequence};
use crate::weigh::{Trust, Weights};
use std::cmp::Reverse;

/// A request on one piece.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PlacedRequest {
    pub position: u32,
    pub request: Request,
    /// The last piece of the code whose size the request depends on, if it does.
    pub last: u32,
}

/// A request for a fixed number of bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Spacer {
    /// The [`Opening`] to put them in, by its `position`.
    pub position: usize,
    /// How many. They are rounded down to whole instructions.
    pub bytes: u32,
}

/// A place within a function, in its final order, where bytes may be put.
#[derive(Clone, Copy, Debug)]
pub struct Opening {
    /// What a [`Spacer`] calls it.
    pub position: usize,
    /// Whether bytes here would run.
    pub runs: bool,
    /// Whether a loop starts here.
    pub is_loop_top: bool,
}

/// Adds bytes to functions, for a purpose of the host's own. `code` is as it was compiled.
pub trait Spacing: std::fmt::Debug + Send + Sync {
    /// The bytes to put within the function, in one of its `openings`.
    fn within(&self, code: &[u8], openings: &[Opening]) -> Option<Spacer>;
    /// The number of dead bytes to put after it.
    fn after(&self, code: &[u8]) -> u32;
}

/// What the later phases read of a function.
#[derive(Clone, Copy)]
pub(crate) struct Subject<'a> {
    pub cfg: &'a Cfg,
    pub sequence: &'a Sequence,
    pub spans: &'a LoopSpans,
    pub weights: &'a Weights,
    pub rules: &'a Rules,
}

/// Every request on a function's pieces.
#[derive(Debug, Default)]
pub(crate) struct Plan {
    /// Sorted by position, then largest boundary first.
    pub placed_requests: Vec<PlacedRequest>,
    pub spacer: Spacer,
    /// Whether the compiler's block before each piece has an edge to it.
    succeeds_previous: Vec<bool>,
    previous_leader: Vec<usize>,
}

impl Plan {
    pub fn make(&mut self, subject: Subject, spacer: Spacer) -> Result<(), Error> {
        let Subject { cfg, sequence, spans, rules, .. } = subject;
        self.placed_requests.clear();
        let unit = sequence.arch.instruction_boundary().bytes();
        self.spacer = Spacer { bytes: spacer.bytes / unit * unit, ..spacer };
        if sequence.pieces.is_empty() {
            return Ok(());
        }
        if rules.asks_for(Setting::NoFallthroughBlocks) {
            self.find_successions(sequence);
        }
        self.place_entry(subject);
        if rules.fitting() == Some(Fitting::Adaptive) && !spans.is_empty() && cfg.source.size() > 16
        {
            self.push(0, Request::new(Fitting::Adaptive.line()).by(Setting::Fit), 0);
        }
        self.place_blocks(subject);
        self.place_host_requests(subject)?;
        self.placed_requests
            .sort_by_key(|placed| (placed.position, Reverse(placed.request.boundary)));
        tracing::debug!(requests = self.placed_requests.len(), "planned");
        Ok(())
    }

    fn find_successions(&mut self, sequence: &Sequence) {
        let mut leader = 0;
        self.previous_leader.clear();
        self.previous_leader.extend(sequence.pieces.iter().enumerate().map(|(position, piece)| {
            let own = if piece.joint == Joint::Leader { position } else { leader };
            std::mem::replace(&mut leader, own)
        }));
        refill(&mut self.succeeds_previous, sequence.pieces.len(), false);
        for edge in &sequence.edges {
            let from = sequence.entry_of(edge.from);
            let to = sequence.entry_of(edge.to);
            self.succeeds_previous[to] |= (self.previous_leader[to]..to).contains(&from);
        }
    }

    fn push(&mut self, position: usize, request: Request, last: usize) {
        self.placed_requests.push(PlacedRequest {
            position: position as u32,
            request,
            last: last as u32,
        });
    }

    fn place_entry(&mut self, Subject { cfg, sequence, weights, rules, .. }: Subject) {
        for &request in rules.requests().iter().filter(|request| request.setting.is_for_functions())
        {
            if !weights.is_dormant || rules.peer_of(request.setting).is_none() {
                self.push(0, request, sequence.pieces.len() - 1);
            }
        }
        let required = cfg.source.alignment.max(sequence.arch.instruction_boundary());
        self.push(0, Request::new(required).by(Setting::Required), 0);
    }

    fn place_blocks(&mut self, subject: Subject) {
        let Subject { cfg, sequence, spans, weights, rules } = subject;
        let for_blocks =
            || rules.requests().iter().filter(|request| !request.setting.is_for_functions());
        let hottest = (weights.trust == Trust::WithinProgram || weights.is_dormant)
            .then(|| weights.blocks.iter().copied().fold(0.0, f64::max));
        for (position, piece) in sequence.pieces.iter().enumerate() {
            if piece.data == Some(DataKind::Constants) && piece.joint != Joint::Glued {
                let boundary = cfg.source.constant_boundary();
                let request = Request::new(boundary).by(Setting::Required);
                self.push(
                    position,
                    Request { residue: piece.start.0 % boundary.bytes(), ..request },
                    0,
                );
            }
            if piece.is_guarded && piece.joint != Joint::Glued {
                let request = Request::new(Boundary::covering(32)).by(Setting::Branches);
                self.push(
                    position,
                    Request { extent: Extent::Clear(piece.source_end().0), ..request },
                    position,
                );
            }
            if piece.joint == Joint::Leader {
                for &request in for_blocks() {
                    let only_jumped_to =
                        position > 0 && piece.is_target && !sequence.is_fallen_into(position);
                    let applies = match request.setting {
                        Setting::Loops => spans.is_top(position),
                        Setting::Jumps => only_jumped_to,
                        Setting::Labels => piece.is_target,
                        Setting::NoFallthroughBlocks => {
                            only_jumped_to && !self.succeeds_previous[position]
                        }
                        // A block that nothing reaches is not worth a pad.
                        _ => position == 0 || piece.is_target || sequence.is_fallen_into(position),
                    };
                    let judge = || hottest.zip(rules.peer_of(request.setting));
                    if applies
                        && judge()
                            .is_none_or(|(hottest, peer)| is_hot(subject, peer, position, hottest))
                    {
                        self.push(position, request, 0);
                    }
                }
            }
        }
    }

    fn place_host_requests(&mut self, Subject { cfg, sequence, .. }: Subject) -> Result<(), Error> {
        for &(offset, request) in &cfg.source.requests {
            let id = cfg.block_at(SourceOffset(offset));
            let block = cfg
                .blocks
                .get(id.index())
                .filter(|block| block.start.0 == offset && block.is_code());
            if block.ok_or(Error::Misplaced(offset))?.joint == Joint::Glued {
                return Err(Error::SplitsSequence(offset));
            } else if request.fill.is_some_and(|fill| !sequence.arch.accepts(fill)) {
                return Err(Error::PartialFill(offset));
            }
            // Code whose size matters keeps the host's order, unless it is the whole function.
            let after = match request.extent.end() {
                Some(end) if end < cfg.source.size() => {
                    sequence.pieces.partition_point(|piece| piece.start.0 < end)
                }
                _ => sequence.pieces.len(),
            };
            if request.boundary > Boundary::NONE {
                self.push(
                    if offset == 0 { 0 } else { sequence.entry_of(id) },
                    request,
                    after.saturating_sub(1),
                );
            }
        }
        Ok(())
    }
}

/// Whether a peer with these counts would align the piece at `position`.
fn is_hot(
    Subject { sequence, weights, .. }: Subject,
    peer: Peer,
    position: usize,
    hottest: f64,
) -> bool {
    let runs = sequence.pieces[position].traffic.runs;
    let previous = position
        .checked_sub(1)
        .map(|previous| sequence.pieces[previous].traffic)
        .unwrap_or_default();
    let fallen = previous.falls;
    let branched = runs - previous.falls;
    match peer {
        _ if weights.is_dormant => false,
        // `align-threshold` is 100, and `align-loop-iterations` is 4.
        Peer::Gcc if sequence.is_fallen_into(position) => {
            runs > hottest / 100.0 && branched > 4.0 * fallen
        }
        Peer::Gcc => {
            branched > hottest / 100.0
                || (runs > 10.0 * previous.runs && previous.runs <= weights.calls / 2.0)
        }
        // A block is cold at a fifth of the entry, and so is a fall-through at a fifth of its block.
        Peer::Llvm => runs > 0.0 && runs >= weights.calls / 5.0 && fallen <= runs / 5.0,
    }
}

/// The heading that a pad before `position` is counted under.
pub(crate) fn cause(
    sequence: &Sequence,
    spans: &LoopSpans,
    position: usize,
    setting: Setting,
) -> Cause {
    match setting {
        _ if position == 0 => Cause::Function,
        _ if !sequence.pieces[position].is_code() => Cause::Constant,
        Setting::Jumps | Setting::NoFallthroughBlocks if !spans.is_top(position) => {
            Cause::JumpTarget
        }
        Setting::Fit => Cause::Loop,
        Setting::Labels | Setting::AllBlocks | Setting::Branches | Setting::Spacer => Cause::Block,
        _ if spans.is_top(position) => Cause::Loop,
        _ if !sequence.is_fallen_into(position) => Cause::JumpTarget,
        _ => Cause::Block,
    }
}

/// The places where a spacer may go.
pub(crate) fn openings(sequence: &Sequence, spans: &LoopSpans) -> Vec<Opening> {
    let open = (1..sequence.pieces.len())
        .filter(|&position| sequence.pieces[position].joint == Joint::Leader);
    open.map(|position| Opening {
        position,
        runs: sequence.is_fallen_into(position),
        is_loop_top: spans.is_top(position),
    })
    .collect()
}

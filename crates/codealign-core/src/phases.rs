//! What the phases leave, which aligning and surveying share.

use crate::cfg::Cfg;
use crate::loops::Loops;
use crate::order::Order;
use crate::plan::{Plan, Subject};
use crate::policy::{Guards, Rules};
use crate::relax::Layout;
use crate::sequence::{Counting, LoopSpans, Parts, Sequence};
use crate::weigh::{Trust, Weights};

#[derive(Debug, Default)]
pub(crate) struct Phases {
    pub loops: Loops,
    has_loops: bool,
    pub weights: Weights,
    pub order: Order,
    pub sequence: Sequence,
    pub spans: LoopSpans,
    plan: Plan,
    pub layout: Layout,
}

/// What the phases after the sequence read, and the two things that they write.
pub(crate) struct LaterPhases<'a> {
    pub subject: Subject<'a>,
    pub loops: &'a Loops,
    pub plan: &'a mut Plan,
    pub layout: &'a mut Layout,
}

impl Phases {
    /// Starts on another function.
    pub fn reset(&mut self) {
        self.forget_loops();
        self.weights.trust = Trust::None;
        self.weights.is_dormant = false;
    }

    pub fn forget_loops(&mut self) {
        self.loops.clear();
        self.has_loops = false;
    }

    /// Finds the loops, unless they are known.
    pub fn find_loops(&mut self, cfg: &Cfg) {
        if !std::mem::replace(&mut self.has_loops, true) {
            let _phase = tracing::debug_span!("loops").entered();
            self.loops.find(cfg.blocks.len(), &cfg.edges);
            tracing::debug!(loops = self.loops.all.len(), "found");
        }
    }

    /// Finds the loops for a report, if no phase needed them.
    pub fn find_loops_late(&mut self) {
        if !std::mem::replace(&mut self.has_loops, true) {
            self.loops.find(self.sequence.block_count, &self.sequence.edges);
            self.spans.find(&self.sequence, &self.loops);
        }
    }

    /// Puts the blocks in their order, and finds where the loops then lie.
    pub fn sequence(&mut self, cfg: &Cfg, guards: Guards, counting: Option<Counting>) {
        self.sequence.make(Parts {
            cfg,
            order: &self.order,
            weights: &self.weights,
            guards,
            counting,
        });
        self.spans.find(&self.sequence, &self.loops);
    }

    pub fn split<'a>(&'a mut self, cfg: &'a Cfg, rules: &'a Rules) -> LaterPhases<'a> {
        let Self { loops, weights, sequence, spans, plan, layout, .. } = self;
        LaterPhases {
            subject: Subject { cfg, sequence, spans, weights, rules },
            loops,
            plan,
            layout,
        }
    }
}

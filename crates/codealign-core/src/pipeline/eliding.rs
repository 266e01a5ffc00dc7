//! The step that elides moves. It follows the weighing, so that profiles and the model see the source.

use super::{Aligner, Job};
use crate::edit_map::Elision;
use crate::frame::Moves;
use crate::policy::Ordering;

impl Job<'_> {
    pub(super) fn may_elide(self) -> bool {
        self.rules.elides_moves() && matches!(self.cfg.source.moves, Moves::Elidable(_))
    }
}

impl Aligner {
    /// If it returns anything, the later phases work on the edited blocks. Those have the ids and the edges of the
    /// source's, so the loops and the weights still hold.
    pub(super) fn elide_moves(
        &mut self,
        job: Job,
        ordering: Option<Ordering>,
        has_case_tests: bool,
    ) -> Option<Elision> {
        let Self { phases, cases, elider, unelided, .. } = self;
        if !job.rules.elides_moves() || unelided.is_some() {
            return None;
        }
        let _phase = tracing::debug_span!("elide").entered();
        let outcome = match &job.cfg.source.moves {
            Moves::Unknown => return None,
            Moves::Kept(reason) => Err(*reason),
            Moves::Elidable(frame) => {
                let weighed = if has_case_tests { &cases.cfg } else { job.cfg };
                let weights: Vec<_> = job
                    .cfg
                    .blocks
                    .iter()
                    .map(|it| phases.weights.blocks[weighed.block_at(it.start)] as f32)
                    .collect();
                elider.elide(job.cfg, frame, &weights, ordering.is_some())
            }
        };
        let elision = outcome.inspect_err(|&reason| *unelided = Some(reason.into())).ok()?;
        if has_case_tests {
            cases.follow_edits(&elider.cfg, &elision.map);
        }
        Some(elision)
    }
}

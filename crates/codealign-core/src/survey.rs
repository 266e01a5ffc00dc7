//! Describes code as it stands, for audits. Nothing here moves a byte.

use crate::cfg::Cfg;
use crate::code::{Data, DataKind};
use crate::error::Error;
use crate::ids::SourceOffset;
use crate::phases::{LaterPhases, Phases};
use crate::plan::{self, Spacer};
use crate::policy::{Guards, Rules};
use crate::report::{Cause, Detail, FunctionReport, Pad};
use crate::request::{Request, Setting};

/// Describes functions as they stand. Reuse one to reuse its memory.
#[derive(Debug, Default)]
pub struct Surveyor(Phases);

impl Surveyor {
    /// Describes `cfg`, with the padding that it has.
    pub fn survey(&mut self, cfg: &Cfg, detail: Detail) -> FunctionReport {
        self.take_as_it_is(cfg, Guards::NONE);
        let Phases { sequence, spans, .. } = &self.0;
        let (padding, data): (Vec<_>, _) =
            cfg.data.iter().cloned().partition(|data| data.kind == DataKind::Padding);
        let describe = |Data { range, .. }| {
            let next = cfg.block_at(SourceOffset(range.start)).next().index();
            let cause = if next < cfg.blocks.len() {
                plan::cause(sequence, spans, next, Setting::Found)
            } else {
                Cause::Function
            };
            let executed = next < cfg.blocks.len() && sequence.is_fallen_into(next);
            Pad {
                offset: range.start,
                len: range.len() as u32,
                cause,
                setting: Setting::Found,
                executed,
                runs: None,
            }
        };
        let pads = padding.into_iter().map(describe).collect();
        let mut report =
            FunctionReport { size: cfg.source.size(), pads, data, ..FunctionReport::default() };
        self.0.describe_flow(&mut report, detail);
        report
    }

    /// What `rules` ask of `cfg`, by source offset. Requests that depend on a size are judged by the
    /// size that the code has now.
    pub fn demands(&mut self, cfg: &Cfg, rules: &Rules) -> Result<Vec<(u32, Request)>, Error> {
        self.take_as_it_is(cfg, rules.guards());
        let LaterPhases { subject, plan, layout, .. } = self.0.split(cfg, rules);
        plan.make(subject, Spacer::default())?;
        layout.size_requests(plan);
        let offset = |position: u32| subject.sequence.pieces[position as usize].start.0;
        Ok(layout.placed_requests.iter().map(|it| (offset(it.position), it.request)).collect())
    }

    fn take_as_it_is(&mut self, cfg: &Cfg, guards: Guards) {
        let phases = &mut self.0;
        phases.reset();
        phases.find_loops(cfg);
        phases.order.keep(cfg);
        phases.sequence(cfg, guards, None);
        phases.layout.keep(&phases.sequence);
    }
}

//! Watches a running task's templates, and applies their `change_mode`.

use std::collections::BTreeMap;

use futures::FutureExt;
use waggon_model::TaskName;

use super::{Outcome, Runner, Work};
use crate::lifecycle::task::Event;
use crate::templates::{Change, Renderer};

/// Each watch is kept under the position of its template.
pub(super) type Watches = BTreeMap<usize, Work>;

/// The template at this position has changed.
pub(super) struct Rendering(usize, Change);

impl Runner {
    pub(super) fn watch_templates_from_start(&mut self, task: &TaskName) {
        let is_first = self.life.tasks.get(task).is_some_and(|task| task.state.restarts == 0);
        self.watch_templates(task, is_first, |_, is_live| is_live);
    }

    /// Anything that they read may have changed while the agent was down, the node included.
    pub(super) fn watch_templates_after_recovery(&mut self, task: &TaskName) {
        self.watch_templates(task, false, |_, _| true);
    }

    pub(super) fn take_rendering(&mut self, task: &TaskName, rendering: Rendering) {
        let Rendering(index, Change { rendered, needs_restart }) = rendering;
        if let Some(stored) =
            self.life.tasks.get_mut(task).and_then(|task| task.rendered.get_mut(index))
        {
            *stored = rendered;
        }
        if needs_restart {
            let reason = "Template with change_mode restart re-rendered".to_owned();
            self.step(task, Event::Restart(reason));
        }
        self.watch_templates(task, false, |position, _| position == index);
    }

    /// Watches the templates that `is_wanted` picks by their position and by whether they are live.
    fn watch_templates(
        &mut self,
        task: &TaskName,
        is_first_start: bool,
        is_wanted: impl Fn(usize, bool) -> bool,
    ) {
        let live =
            self.live.get(task).and_then(|live| live.setting.as_ref().zip(live.handle.clone()));
        let Some(((setting, handle), life)) = live.zip(self.life.tasks.get(task)) else { return };
        let templates =
            Renderer::all(setting, &self.resident).into_iter().zip(life.rendered.clone());
        for (index, (renderer, last)) in templates.enumerate() {
            let greets = is_first_start && renderer.greets();
            if !greets && !is_wanted(index, last.is_live) {
                continue;
            }
            let (name, handle) = (task.clone(), handle.clone());
            let change = async move {
                if greets {
                    renderer.greet(&*handle).await?;
                }
                renderer.next_change(last, handle).await
            };
            let work = self.in_background(change.map(move |change| match change {
                Ok(change) => Outcome::Rendered(name, Rendering(index, change)),
                Err(failure) => Outcome::Event(name, Event::Failed(failure)),
            }));
            self.live.entry(task.clone()).or_default().template_watches.insert(index, work);
        }
    }
}

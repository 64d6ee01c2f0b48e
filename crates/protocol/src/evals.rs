//! Requests about evaluations.

use serde::{Deserialize, Serialize};
use waggon_model::{EvalId, EvalStatus, IdPrefix, JobId};

use crate::Capability::ReadJob;
use crate::views::{AllocStub, EvalView};
use crate::{Need, Scope, Served, Written, request};

/// Oldest first.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListEvals {
    pub scope: Scope,
    pub prefix: IdPrefix,
    pub job: Option<JobId>,
    pub status: Option<EvalStatus>,
}

request!(ListEvals -> Vec<EvalView>, |it| Served::Reader, Need::Listing(&it.scope, ReadJob));

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GetEval(pub EvalId);

request!(GetEval -> EvalView, |it| Served::Reader, Need::Eval(it.0, ReadJob));

/// Those that it placed or updated.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListEvalAllocs(pub EvalId);

request!(ListEvalAllocs -> Vec<AllocStub>, |it| Served::Reader, Need::Eval(it.0, ReadJob));

/// Only while the scheduler is paused.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeleteEvals(pub Vec<EvalId>);

request!(DeleteEvals -> Written, |_| Served::Leader, Need::Management);

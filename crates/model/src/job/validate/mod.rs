//! The rules that a complete job must keep. Every rule is tried, so one run names all problems.

use super::{Job, Problems};
use crate::schema::Path;

pub(super) fn job(job: &Job, problems: &mut Problems) {
    if job.groups.is_empty() {
        problems.error(Path::default(), "a job needs at least one group");
    }
}

//! Rules for restarts, rescheduling, updates and migration. The least values are Nomad's.

use super::*;
use crate::Duration;

const LEAST_RESTART_INTERVAL: Duration = Duration::from_secs(5);
const LEAST_RESCHEDULE_DELAY: Duration = Duration::from_secs(5);
const LEAST_RESCHEDULE_INTERVAL: Duration = Duration::from_secs(15);

pub(super) fn at_least(at: &mut At, key: &'static Key, value: Duration, least: Duration) {
    at.refuse_key(key, value < least, format_args!("must be at least {least}, not {value}"));
}

fn attempts_fit(at: &mut At, attempts: u32, delay: Duration, interval: Duration) {
    at.refuse(
        delay.as_nanos().saturating_mul(attempts.into()) > interval.as_nanos(),
        format_args!(
            "{attempts} attempts with a delay of {delay} do not fit in an interval of {interval}"
        ),
    );
}

pub(super) fn restart(at: &mut At, policy: &RestartPolicy) {
    at_least(at, RestartPolicy::INTERVAL, policy.interval, LEAST_RESTART_INTERVAL);
    attempts_fit(at, policy.attempts, policy.delay, policy.interval);
    let is_ambiguous = policy.attempts == 0 && policy.mode == RestartMode::Delay;
    at.refuse_key(RestartPolicy::MODE, is_ambiguous, "must be \"fail\" when attempts is 0");
}

pub(super) fn reschedule(at: &mut At, policy: &ReschedulePolicy) {
    if !policy.is_enabled() {
        return;
    }
    let is_ambiguous = policy.attempts > 0 && policy.unlimited;
    at.refuse_key(ReschedulePolicy::ATTEMPTS, is_ambiguous, "needs unlimited = false");
    at_least(at, ReschedulePolicy::DELAY, policy.delay, LEAST_RESCHEDULE_DELAY);
    let is_constant = policy.delay_function == DelayFunction::Constant;
    if !is_constant {
        at_least(at, ReschedulePolicy::MAX_DELAY, policy.max_delay, policy.delay);
    }
    if !policy.unlimited {
        at_least(at, ReschedulePolicy::INTERVAL, policy.interval, LEAST_RESCHEDULE_INTERVAL);
        if is_constant {
            attempts_fit(at, policy.attempts, policy.delay, policy.interval);
        }
    }
}

pub(super) fn update(at: &mut At, update: &UpdateStrategy, kind: JobType) {
    let UpdateStrategy { min_healthy_time, healthy_deadline, progress_deadline, .. } = *update;
    at.refuse(kind.is_batch(), "a batch or sysbatch job cannot have an update block");
    at.refuse_key(UpdateStrategy::STAGGER, update.stagger.is_zero(), "must be above zero");
    at.refuse_key(
        UpdateStrategy::AUTO_PROMOTE,
        update.auto_promote && update.canary == 0,
        "needs a canary",
    );
    at.refuse_key(
        UpdateStrategy::MIN_HEALTHY_TIME,
        min_healthy_time >= healthy_deadline,
        format_args!("must be less than healthy_deadline, {healthy_deadline}"),
    );
    at.refuse_key(
        UpdateStrategy::HEALTHY_DEADLINE,
        !progress_deadline.is_zero() && healthy_deadline >= progress_deadline,
        format_args!("must be less than progress_deadline, {progress_deadline}"),
    );
}

pub(super) fn migrate(at: &mut At, migrate: &MigrateStrategy, kind: JobType) {
    let deadline = migrate.healthy_deadline;
    at.refuse(kind != JobType::Service, "only a service job can have a migrate block");
    let is_manual = migrate.health_check == HealthCheck::Manual;
    at.refuse_key(
        MigrateStrategy::HEALTH_CHECK,
        is_manual,
        "must be \"checks\" or \"task_states\"",
    );
    at.refuse_key(
        MigrateStrategy::MIN_HEALTHY_TIME,
        migrate.min_healthy_time > deadline,
        format_args!("must not be above healthy_deadline, {deadline}"),
    );
}

pub(super) fn disconnection(at: &mut At, group: &Group, kind: JobType) {
    let is_set = |time: Option<Duration>| time.is_some_and(|time| !time.is_zero());
    let stops = is_set(group.stop_after_client_disconnect);
    let key = Group::STOP_AFTER_CLIENT_DISCONNECT;
    at.refuse_key(key, stops && kind.is_system(), "is only for service and batch jobs");
    at.refuse_key(
        key,
        stops && is_set(group.max_client_disconnect),
        "cannot be used with max_client_disconnect",
    );
    at.some(Group::DISCONNECT, &group.disconnect, |at, block| {
        let is_both = !block.lost_after.is_zero() && is_set(block.stop_on_client_after);
        at.refuse(is_both, "lost_after cannot be used with stop_on_client_after");
    });
}

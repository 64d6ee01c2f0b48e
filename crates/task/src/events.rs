//! The events of a task's story. Tools match on their types and details, which are Nomad's.

use std::fmt::Display;
use std::time::Duration;

use smol_str::ToSmolStr;
use waggon_drivers::{Exit, Signal};
use waggon_model::{TaskEvent, TaskName};

/// Ten events a task are replicated to every server, so one long error must not swell them.
const MAX_TEXT_BYTES: usize = 1024;

fn clipped(text: impl Display) -> String {
    let mut text = text.to_string();
    if text.len() > MAX_TEXT_BYTES {
        text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
        text.push('…');
    }
    text
}

fn event(kind: &'static str, shown: impl Display, details: &[(&str, &dyn Display)]) -> TaskEvent {
    let details = details.iter().map(|(key, value)| (key.to_smolstr(), clipped(value).into()));
    let (kind, display_message) = (kind.into(), clipped(shown));
    TaskEvent { kind, display_message, details: details.collect(), ..TaskEvent::default() }
}

fn go(duration: Duration) -> waggon_model::Duration {
    duration.into()
}

/// Marks the event that makes its task fail.
pub fn failing(mut event: TaskEvent) -> TaskEvent {
    event.details.insert("fails_task".into(), "true".into());
    TaskEvent { fails_task: true, ..event }
}

/// The client has been assigned the task.
pub fn received() -> TaskEvent {
    event("Received", "Task received by client", &[])
}

/// Tells of progress in the task's set-up.
pub fn setup(message: impl Display) -> TaskEvent {
    TaskEvent {
        message: clipped(&message),
        ..event("Task Setup", &message, &[("message", &message)])
    }
}

/// The task's set-up has failed.
pub fn setup_failure(error: impl Display) -> TaskEvent {
    event("Setup Failure", &error, &[("setup_error", &error)])
}

/// The job asks for what this node never does.
pub fn invalid(error: impl Display) -> TaskEvent {
    event("Failed Validation", &error, &[("validation_error", &error)])
}

/// Passes on news from the task's driver.
pub fn driver(message: impl Display) -> TaskEvent {
    event("Driver", &message, &[("driver_message", &message)])
}

/// The driver could not start the task.
pub fn driver_failure(error: impl Display) -> TaskEvent {
    event("Driver Failure", &error, &[("driver_error", &error)])
}

/// Tells of progress with an artifact.
pub fn downloading(progress: impl Display) -> TaskEvent {
    event("Downloading Artifacts", progress, &[])
}

/// An artifact could not be fetched.
pub fn download_failure(error: impl Display) -> TaskEvent {
    event("Failed Artifact Download", &error, &[("download_error", &error)])
}

/// Tells what a template waits for, or has done.
pub fn template(message: impl Display) -> TaskEvent {
    event("Template", message, &[])
}

/// The task's process has started.
pub fn started() -> TaskEvent {
    event("Started", "Task started by client", &[])
}

/// The task's process has exited.
pub fn terminated(exit: &Exit) -> TaskEvent {
    let Exit { code, signal, oom_killed, .. } = *exit;
    let mut shown = format!("Exit Code: {code}");
    if signal != 0 {
        shown += &format!(", Signal: {signal}");
    }
    let details: [(_, &dyn Display); 3] =
        [("exit_code", &code), ("signal", &signal), ("oom_killed", &oom_killed)];
    let mut details = details.to_vec();
    let message = exit.lost.as_deref().or(oom_killed.then_some("OOM Killed"));
    if let Some(message) = &message {
        shown += &format!(", Exit Message: {message:?}");
        details.push(("exit_message", message));
    }
    let message = message.unwrap_or_default().to_owned();
    TaskEvent { exit_code: code, signal, message, ..event("Terminated", shown, &details) }
}

/// The task starts again after `delay`.
pub fn restarting(reason: &str, delay: Duration) -> TaskEvent {
    let shown = match reason {
        "" | "Restart within policy" => format!("Task restarting in {}", go(delay)),
        _ => format!("{reason} - Task restarting in {}", go(delay)),
    };
    event("Restarting", shown, &[("restart_reason", &reason), ("start_delay", &delay.as_nanos())])
}

/// The task has failed for good.
pub fn not_restarting(reason: &str) -> TaskEvent {
    event("Not Restarting", reason, &[("restart_reason", &reason)])
}

/// Something has asked for the task to be restarted.
pub fn restart_signaled(reason: &str) -> TaskEvent {
    event("Restart Signaled", reason, &[("restart_reason", &reason)])
}

/// The task is being sent a signal.
pub fn signaling(signal: Signal, reason: &str) -> TaskEvent {
    let shown = format!("Task being sent signal {signal}: {reason}");
    event("Signaling", shown, &[("signal", &signal), ("task_signal_reason", &reason)])
}

/// The task serves on for its `shutdown_delay`.
pub fn lingering(delay: Duration) -> TaskEvent {
    let shown = format!("Waiting for shutdown_delay of {} before killing the task", go(delay));
    event("Waiting for shutdown delay", shown, &[])
}

/// The task has been told to stop, and is killed after `timeout`.
pub fn killing(timeout: Duration) -> TaskEvent {
    let shown = format!("Sent interrupt. Waiting {} before force killing", go(timeout));
    event("Killing", shown, &[("kill_timeout", &go(timeout))])
}

/// The task has exited after it was told to stop.
pub fn killed() -> TaskEvent {
    event("Killed", "Task successfully killed", &[])
}

/// The task was stopped while it had no process.
pub fn cancelled() -> TaskEvent {
    event("Killed", "Task was stopped while it was not running", &[])
}

/// The task is stopped because another of its group has failed.
pub fn sibling_failed(sibling: &TaskName) -> TaskEvent {
    let shown = format!("Task's sibling {sibling:?} failed");
    event("Sibling Task Failed", shown, &[("failed_sibling", sibling)])
}

/// The task is stopped because its group's leader has ended.
pub fn leader_dead() -> TaskEvent {
    event("Leader Task Dead", "Leader Task in Group dead", &[])
}

/// The task is stopped because its group's main tasks have ended.
pub fn main_dead() -> TaskEvent {
    event("Main Tasks Dead", "Main tasks in the group died", &[])
}

/// The task is stopped because its group's `max_run_duration` has passed.
pub fn out_of_time() -> TaskEvent {
    event("Max Run Duration Exceeded", "The group's max_run_duration has passed", &[])
}

/// The task is killed because its allocation takes disk space that was promised to others.
pub fn disk_exceeded(used_mb: u64, size_mb: u64, free_mb: u64) -> TaskEvent {
    let shown = format!(
        "The allocation uses {used_mb} MB, past its ephemeral_disk size of {size_mb} MB, and the \
         node has only {free_mb} MB left"
    );
    event("Disk Resources Exceeded", shown, &[("disk_limit", &size_mb), ("disk_size", &used_mb)])
}

/// The tasks did not run for long enough by the `healthy_deadline`.
pub fn unhealthy(min_healthy_time: Duration, deadline: Duration) -> TaskEvent {
    let (time, deadline) = (go(min_healthy_time), go(deadline));
    let shown = format!(
        "Task not running for min_healthy_time of {time} by healthy_deadline of {deadline}"
    );
    event("Alloc Unhealthy", shown, &[])
}

/// The checks did not pass by the `healthy_deadline`.
pub fn checks_unhealthy(why: &str, deadline: Duration) -> TaskEvent {
    event("Alloc Unhealthy", format!("By healthy_deadline of {}, {why}", go(deadline)), &[])
}

/// The task's storage plugin answers.
pub fn plugin_healthy(id: &str) -> TaskEvent {
    TaskEvent { kind: "Plugin became healthy".into(), ..setup(format_args!("plugin: {id}")) }
}

/// The task's storage plugin no longer answers.
pub fn plugin_unhealthy(why: &str) -> TaskEvent {
    TaskEvent { kind: "Plugin became unhealthy".into(), ..setup(format_args!("Error: {why}")) }
}

/// A service could not be registered or served.
pub fn service_failure(why: &str) -> TaskEvent {
    event("Service Failure", why, &[])
}

//! Service and batch groups: `count` places, each with an index and one occupant.
//!
//! Canaries are a second tier with places of their own, beside the regular ones. Each borrows the
//! index of an allocation that it will replace, so promotion leaves two occupants in a place, and
//! the older goes.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use waggon_model::job::HealthCheck;
use waggon_model::job::Reconcile;
use waggon_model::{Alloc, AllocId, ClientStatus, StopReason};
use waggon_state::SUCCESSION_LEVEL;

use super::reschedule::{Verdict, verdict, with_attempt};
use super::rollout::RolloutRules;
use super::standing::{Age, Leave, Member, Standing, classify, is_about_to_report, must_leave};
use super::{GroupContext, GroupWanted, Slot, Spec};

pub(super) fn reconcile<'a>(scene: GroupContext<'a>, allocs: &[&'a Alloc]) -> GroupWanted<'a> {
    let count = scene.spec.group.count;
    let members = classify(scene, allocs);
    let pace = RolloutRules::of(scene, &members, |canaries| if count > 0 { canaries } else { 0 });
    let mut group = Counted { scene, pace, wanted: GroupWanted::new(scene.spec) };
    let (mut regular, mut canaries) = group.split(members);

    group.trim(&mut regular, count);
    group.refill(&mut regular, count, &[]);
    let obsolete: Vec<_> = regular
        .occupants
        .iter()
        .filter(|member| member.is_obsolete())
        .map(|member| member.alloc)
        .collect();
    group.roll(&regular, &obsolete);

    let wanted_canaries = if group.pace.has_failed() { 0 } else { group.pace.canaries };
    let borrowed: Vec<_> = obsolete.iter().map(|alloc| alloc.index).collect();
    group.trim(&mut canaries, wanted_canaries);
    group.refill(&mut canaries, wanted_canaries, &borrowed);

    let occupants = [regular.occupants, canaries.occupants].concat();
    let replaced = group.wanted.slots.iter().filter(|slot| slot.stops_previous.is_some()).count();
    group.await_stopping(allocs);
    let Counted { pace, mut wanted, .. } = group;
    wanted.kept = occupants.len().saturating_sub(replaced + wanted.updates.len()) as u32;
    pace.sum_up(&mut wanted, &occupants, count);
    wanted
}

struct Counted<'a> {
    scene: GroupContext<'a>,
    pace: RolloutRules<'a>,
    wanted: GroupWanted<'a>,
}

#[derive(Default)]
struct Tier<'a> {
    is_canary: bool,
    /// The allocations that hold the places, by index.
    occupants: Vec<Member<'a>>,
    /// The last to have left each place.
    vacated: BTreeMap<u32, &'a Alloc>,
}

impl<'a> Counted<'a> {
    /// Returns the regular tier and the canaries.
    fn split(&mut self, members: Vec<Member<'a>>) -> (Tier<'a>, Tier<'a>) {
        let (mut regular, mut canaries) =
            (Tier::default(), Tier { is_canary: true, ..Tier::default() });
        for mut member in members {
            let alloc = member.alloc;
            let is_current = self.scene.record.is_current(alloc);
            if alloc.canary && (!is_current || self.pace.has_failed()) {
                self.stop(&member, StopReason::CanaryWithdrawn);
                continue;
            }
            // A new version is a new chance, whatever the old one's policy had left.
            if member.standing == Standing::Failed && !is_current && !self.pace.is_holding() {
                member.standing = Standing::Vacated;
            }
            let tier =
                if alloc.canary && self.pace.canaries > 0 { &mut canaries } else { &mut regular };
            if member.keeps_its_place() {
                tier.occupants.push(member);
            } else if member.standing == Standing::Vacated {
                tier.vacated.insert(alloc.index, alloc);
            }
        }
        (regular, canaries)
    }

    fn stop(&mut self, member: &Member<'a>, reason: StopReason) {
        if member.alloc.is_live() || member.standing == Standing::Failed {
            self.wanted.stops.push((member.alloc, reason));
        }
    }

    /// Leaves one occupant in each place, and no more than `count` places.
    fn trim(&mut self, tier: &mut Tier<'a>, count: u32) {
        let mut kept = Vec::new();
        for rivals in tier.occupants.chunk_by_mut(|a, b| a.alloc.index == b.alloc.index) {
            let disk_owner = self.disk_owner(rivals);
            rivals.sort_by_key(|member| {
                Reverse((Some(member.alloc.id) == disk_owner, self.claim(member)))
            });
            for loser in &rivals[1..] {
                let is_older = loser.alloc.job_version != rivals[0].alloc.job_version;
                self.stop(
                    loser,
                    if is_older { StopReason::Updated } else { StopReason::Reconnected },
                );
            }
            kept.push(rivals[0]);
        }
        kept.sort_by_key(|member| (member.standing == Standing::Failed, member.alloc.index));
        for surplus in kept.split_off(kept.len().min(count as usize)) {
            self.stop(&surplus, StopReason::NotNeeded);
        }
        kept.sort_by_key(|member| member.alloc.index);
        tier.occupants = kept;
    }

    /// An original that is back has the sticky disk, without which its replacement had to start.
    fn disk_owner(&self, rivals: &[Member<'a>]) -> Option<AllocId> {
        let group = self.scene.spec.group;
        if rivals.len() < 2
            || !group.ephemeral_disk.is_sticky()
            || group.disconnect_policy().reconcile == Reconcile::KeepReplacement
        {
            return None;
        }
        let previous = |id: &AllocId| self.scene.state.alloc(*id)?.previous;
        let ancestors =
            |member: &Member<'_>| std::iter::successors(member.alloc.previous, previous);
        let replaced: BTreeSet<_> = rivals.iter().flat_map(ancestors).collect();
        let mut sound =
            rivals.iter().filter(|member| member.alloc.is_live() && member.alloc.has_disk());
        sound.find(|member| replaced.contains(&member.alloc.id)).map(|member| member.alloc.id)
    }

    /// Of two occupants of one place, the greater claim stays. On a tie the original does.
    fn claim(&self, member: &Member<'_>) -> (bool, u64, i64) {
        let alloc = member.alloc;
        let has_started = alloc.report.as_ref().is_some_and(|report| report.has_started());
        let running_since = has_started.then(|| alloc.status_time.unwrap_or(alloc.create_time));
        let preference = match self.scene.spec.group.disconnect_policy().reconcile {
            Reconcile::KeepOriginal => 0,
            Reconcile::KeepReplacement => alloc.create_time.as_nanos(),
            Reconcile::BestScore => {
                running_since.map_or(i64::MIN, |_| (alloc.search.score * 1e6) as i64)
            }
            Reconcile::LongestRunning => running_since.map_or(i64::MIN, |since| -since.as_nanos()),
        };
        let can_serve = member.standing != Standing::Failed && !member.is_stranded();
        (can_serve, alloc.job_version, preference)
    }

    /// Replaces what failed, fills empty places, and moves what must leave its node. Fresh places
    /// take `preferred` indexes first.
    fn refill(&mut self, tier: &mut Tier<'a>, count: u32, preferred: &[u32]) {
        let before = self.wanted.slots.len();
        for member in tier.occupants.iter().filter(|member| member.standing == Standing::Failed) {
            self.reschedule(member.alloc);
        }
        self.fill(tier, count, preferred);
        self.replace_stranded(tier);
        self.migrate(tier, self.wanted.slots.len() - before);
        self.wanted.slots[before..].iter_mut().for_each(|slot| slot.canary = tier.is_canary);
    }

    /// They serve nobody, so all go at once. Each stops only when its heir has a place, because its
    /// address may yet return. A drain's deadline stops it in any case.
    fn replace_stranded(&mut self, tier: &mut Tier<'a>) {
        let scene = self.scene;
        let goes = |member: &mut Member<'a>| {
            member.is_stranded() && must_leave(scene, member.alloc) != Leave::Now
        };
        for Member { alloc, .. } in tier.occupants.extract_if(.., goes).collect::<Vec<_>>() {
            let spec = self.successor_of(alloc);
            self.wanted.slots.push(Slot::replacing(alloc, spec, Some(StopReason::AddressLost)));
        }
    }

    /// The version that takes an allocation's place.
    fn successor_of(&self, alloc: &Alloc) -> Spec<'a> {
        let fallback = self.pace.is_holding().then(|| self.scene.fallback_for(alloc));
        fallback.flatten().unwrap_or(self.scene.spec)
    }

    fn reschedule(&mut self, alloc: &'a Alloc) {
        if self.pace.includes(alloc) && self.pace.is_halted() {
            return self.wanted.parked.push(alloc.id);
        }
        let spec = self.successor_of(alloc);
        match verdict(self.scene, alloc, spec.group.reschedule.as_ref()) {
            Verdict::Now(reschedules) => {
                let slot = Slot::replacing(alloc, spec, Some(StopReason::Rescheduled));
                self.wanted.slots.push(Slot { reschedules, ..slot });
            }
            Verdict::At(time) => {
                self.wanted.delays.entry(time).or_default().push(alloc.id);
                self.wanted.awaiting_heir.push(alloc.id);
            }
            Verdict::Waiting => self.wanted.awaiting_heir.push(alloc.id),
            // Batch work is over then, but a service's next version wants the disk.
            Verdict::Never if spec.job.kind.is_batch() => {}
            Verdict::Never => self.wanted.parked.push(alloc.id),
        }
    }

    fn fill(&mut self, tier: &Tier<'a>, count: u32, preferred: &[u32]) {
        let mut taken: BTreeSet<_> =
            tier.occupants.iter().map(|member| member.alloc.index).collect();
        let missing = count as usize - taken.len();
        self.scene.budget.hold(missing.saturating_mul(size_of::<Slot<'_>>()));
        let is_loss = |alloc: &Alloc| {
            !matches!(alloc.stop, Some(StopReason::NotNeeded | StopReason::JobStopped))
        };
        let is_recent =
            |alloc: &Alloc| self.pace.is_holding() || self.scene.record.is_current(alloc);
        let lost = tier.vacated.values().filter(|alloc| is_loss(alloc) && is_recent(alloc));
        let indexes = lost.map(|alloc| alloc.index).chain(preferred.iter().copied()).chain(0..);
        let indexes: Vec<_> = indexes.filter(|index| taken.insert(*index)).take(missing).collect();
        for index in indexes {
            let previous = tier.vacated.get(&index).copied();
            self.wanted.awaiting_heir.extend(previous.map(|previous| previous.id));
            let must_wait =
                if tier.is_canary { self.pace.is_halted() } else { self.pace.is_holding() };
            match previous {
                Some(previous) if is_about_to_report(self.scene, previous) => {
                    self.wanted.deferred += 1
                }
                Some(previous) if self.waits_for_its_client(previous) => self.wanted.deferred += 1,
                Some(previous) if is_loss(previous) || !must_wait => {
                    let reason = match previous.has_lost_address() {
                        true => StopReason::AddressLost,
                        false => StopReason::Updated,
                    };
                    let stop = (!previous.is_holding()).then_some(reason);
                    let slot = Slot::replacing(previous, self.successor_of(previous), stop);
                    let migrated = previous.stop == Some(StopReason::Drained);
                    // A copy of work that may still run spends an attempt.
                    let policy = slot.spec.group.reschedule.as_ref().filter(|_| previous.is_live());
                    let now = self.scene.now;
                    let reschedules = policy
                        .map_or(Vec::new(), |policy| with_attempt(policy, previous, now, now));
                    self.wanted.slots.push(Slot { migrated, reschedules, ..slot });
                }
                _ if must_wait => self.wanted.deferred += 1,
                _ => self.wanted.slots.push(Slot::new(self.scene.spec, index)),
            }
        }
    }

    /// An heir waits only for the allocation that it replaces. So a place gets no further heir while
    /// an earlier one is still stopping, and that one's exit causes the next evaluation.
    fn await_stopping(&mut self, allocs: &[&Alloc]) {
        if !self.scene.state.has_reached(SUCCESSION_LEVEL) {
            return;
        }
        let stopping = allocs
            .iter()
            .filter(|alloc| alloc.stop.is_some() && alloc.is_present() && alloc.next.is_some());
        let places: BTreeSet<_> = stopping.map(|alloc| (alloc.canary, alloc.index)).collect();
        let wanted = &mut self.wanted;
        for slot in wanted.slots.extract_if(.., |slot| places.contains(&(slot.canary, slot.index)))
        {
            wanted.deferred += 1;
            let Some(previous) = slot.previous else { continue };
            wanted.awaiting_heir.push(previous.id);
            // It has not started, and now it never should.
            if let Some(reason) = slot.stops_previous.filter(|_| previous.is_live()) {
                wanted.stops.push((previous, reason));
            }
        }
    }

    /// A lost allocation may run on until `stop_on_client_after`, so its successor waits as long.
    fn waits_for_its_client(&mut self, alloc: &Alloc) -> bool {
        let scene = self.scene;
        let own = scene.spec_of(alloc).filter(|_| alloc.status() == ClientStatus::Lost);
        let limit = own.and_then(|spec| spec.group.disconnect_policy().stop_on_client_after);
        let Some(limit) = limit else { return false };
        let followup = alloc.followup.and_then(|id| scene.state.eval(id));
        let due =
            followup.and_then(|eval| eval.wait_until).unwrap_or(alloc.modify_time + limit.to_std());
        if due > scene.now && followup.is_none_or(|eval| !eval.status.is_open()) {
            self.wanted.delays.entry(due).or_default().push(alloc.id);
        }
        due > scene.now
    }

    /// `empty` places are already without a running occupant.
    fn migrate(&mut self, tier: &mut Tier<'a>, empty: usize) {
        let scene = self.scene;
        let is_running = |member: &Member<'_>| matches!(member.standing, Standing::Running(_));
        let is_unproven = |member: &&Member<'_>| {
            let alloc = member.alloc;
            let update = scene.spec_of(alloc).and_then(|spec| spec.group.update.as_ref());
            let is_judged_by_hand = alloc.deployment.is_some()
                && update.is_some_and(|update| update.health_check == HealthCheck::Manual);
            let is_moving_in = alloc.migrated && !alloc.is_healthy() && !is_judged_by_hand;
            is_running(member)
                && (is_moving_in || self.pace.is_on_trial(alloc))
                && must_leave(scene, alloc) == Leave::Never
        };
        let mut at_once =
            scene.spec.group.migrate.as_ref().map_or(1, |migrate| migrate.max_parallel as usize);
        // What moves during a rollout changes its version too, so the stricter pace holds.
        if !self.pace.is_holding() && tier.occupants.iter().any(Member::is_obsolete) {
            at_once = at_once.min(self.pace.max_parallel());
        }
        let mut turns =
            at_once.saturating_sub(empty + tier.occupants.iter().filter(is_unproven).count());
        let leaves = |member: &mut Member<'a>| match must_leave(scene, member.alloc) {
            _ if !is_running(member) => false,
            Leave::InTurn if !tier.is_canary => {
                turns.checked_sub(1).map(|left| turns = left).is_some()
            }
            Leave::InTurn | Leave::Now => true,
            Leave::Never => false,
        };
        for Member { alloc, .. } in tier.occupants.extract_if(.., leaves).collect::<Vec<_>>() {
            self.wanted.stops.push((alloc, StopReason::Drained));
            if !scene.spec.job.kind.is_batch() {
                let slot = Slot::replacing(alloc, self.successor_of(alloc), None);
                self.wanted.slots.push(Slot { migrated: true, ..slot });
            }
        }
    }

    /// Brings running allocations to the current version, as far as the pace allows.
    fn roll(&mut self, regular: &Tier<'a>, obsolete: &[&'a Alloc]) {
        let updatable = regular
            .occupants
            .iter()
            .filter(|member| member.standing == Standing::Running(Age::Updatable));
        self.wanted.updates.extend(updatable.map(|member| member.alloc));
        let allowance = match self.pace.is_holding() {
            true => 0,
            false => self.pace.allowance(&regular.occupants, self.wanted.slots.len()),
        };
        // Replacing one that has never served costs nothing, and ends a bad version soonest.
        let mut obsolete = obsolete.to_vec();
        obsolete.sort_by_key(|alloc| alloc.deployment.is_none() || alloc.is_healthy());
        let (now, later) = obsolete.split_at(allowance.min(obsolete.len()));
        let replace =
            |alloc: &&'a Alloc| Slot::replacing(alloc, self.scene.spec, Some(StopReason::Updated));
        self.wanted.slots.extend(now.iter().map(replace));
        self.wanted.deferred += later.len() as u32;
    }
}

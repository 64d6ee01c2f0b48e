//! The replies that the newest state has given, for callers who ask the same before it changes.
//!
//! Promise: a kept reply is the very one that would be built: from the same state, for the same
//! request and page, and with the same grants if the reply depends on those. The caller has been let
//! in, and the state shown to be the newest, before this is asked.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use waggon_protocol::{Grants, Payload};
use waggon_state::State;

use crate::wake::{Built, Question};

/// Of the questions and their encoded replies. The values behind those take as much again, or so.
const MOST_BYTES: usize = 8 << 20;
const LARGEST: usize = 1 << 20;
/// The least that a reply counts for.
const LEAST_BYTES: usize = 2 << 10;
/// Grants may be large, and are searched one by one.
const MOST_AUDIENCES: usize = 64;

/// A body, and where the next page starts.
type Reply = (Payload, Option<String>);

/// The replies for callers with these grants, or with None for anyone, by what was asked.
type Audience = (Option<Arc<Grants>>, BTreeMap<Vec<u8>, Reply>);

#[derive(Default)]
struct Kept {
    /// Weak, so that an outdated state is freed and yet no other can have its address.
    state: Weak<State>,
    audiences: Vec<Audience>,
    bytes: usize,
}

impl Kept {
    fn is_of(&self, state: &Arc<State>) -> bool {
        self.state.as_ptr() == Arc::as_ptr(state)
    }

    fn place_of(&self, grants: &Option<Arc<Grants>>) -> Option<usize> {
        self.audiences.iter().position(|(it, _)| it == grants)
    }
}

#[derive(Default)]
pub(crate) struct KeptReplies(Mutex<Kept>);

impl KeptReplies {
    pub(crate) fn reply(
        self: &Arc<Self>,
        question: Question,
        build: &mut dyn FnMut() -> Built,
    ) -> Built {
        if let Some(reply) = self.find(&question) {
            return Ok(reply);
        }
        let (body, next_token) = build()?;
        let (all, token) = (self.clone(), next_token.clone());
        let keep = move |body, size| all.keep(&question, (body, token.clone()), size);
        Ok((body.offered(keep), next_token))
    }

    fn find(&self, Question { state, asked, grants }: &Question) -> Option<Reply> {
        let kept = Some(self.0.lock()).filter(|kept| kept.is_of(state))?;
        kept.audiences[kept.place_of(grants)?].1.get(asked).cloned()
    }

    fn keep(&self, Question { state, asked, grants }: &Question, reply: Reply, size: usize) {
        let bytes = LEAST_BYTES.max(asked.len() + size);
        if bytes > LARGEST {
            return;
        }
        // Declared first, so that it is freed after the lock is given up.
        let _outdated;
        let mut kept = self.0.lock();
        let is_full = kept.bytes + bytes > MOST_BYTES || kept.audiences.len() == MOST_AUDIENCES;
        if is_full || !kept.is_of(state) {
            _outdated = std::mem::take(&mut *kept);
            kept.state = Arc::downgrade(state);
        }
        let place = kept.place_of(grants).unwrap_or_else(|| {
            kept.audiences.push((grants.clone(), BTreeMap::new()));
            kept.audiences.len() - 1
        });
        kept.audiences[place].1.insert(asked.clone(), reply);
        kept.bytes += bytes;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Default)]
    struct Asker {
        replies: Arc<KeptReplies>,
        state: Arc<State>,
        built: u32,
    }

    impl Asker {
        /// Which build gave the reply.
        fn ask(&mut self, asked: usize, grants: Option<Grants>, size: usize) -> u32 {
            let (asked, grants) = (asked.to_le_bytes().into(), grants.map(Arc::new));
            let question = Question { state: self.state.clone(), asked, grants };
            let reply = self.replies.reply(question, &mut || {
                self.built += 1;
                Ok((Payload::new((self.built, "x".repeat(size))), Some(self.built.to_string())))
            });
            let (body, next_token) = reply.unwrap();
            let json = body.to_json::<(u32, String)>().unwrap();
            let (number, _): (u32, String) = serde_json::from_slice(&json).unwrap();
            assert_eq!(next_token, Some(number.to_string()));
            number
        }
    }

    #[test]
    fn a_reply_is_kept_only_for_the_same_question_grants_and_state() {
        let mut asker = Asker::default();
        assert_eq!([0, 1, 0, 1].map(|asked| asker.ask(asked, None, 0)), [1, 2, 1, 2]);
        let callers = [Grants::everything(), Grants::everything(), Grants::default()];
        assert_eq!(callers.map(|grants| asker.ask(0, Some(grants), 0)), [3, 3, 4]);
        assert_eq!(asker.ask(0, None, 0), 1);
        asker.state = Arc::default();
        assert_eq!([1, 0, 1].map(|asked| asker.ask(asked, None, 0)), [5, 6, 5]);
    }

    #[test]
    fn kept_replies_are_bounded_in_size_and_number() {
        let mut asker = Asker::default();
        assert_ne!(asker.ask(0, None, LARGEST), asker.ask(0, None, LARGEST));
        for (count, size) in [(MOST_BYTES / LEAST_BYTES, 0), (MOST_BYTES / LARGEST, LARGEST - 99)] {
            let mut asker = Asker::default();
            (0..count).for_each(|asked| _ = asker.ask(asked, None, size));
            assert_eq!(asker.ask(0, None, size), 1);
            assert_eq!(asker.ask(count, None, size), asker.ask(count, None, size));
            assert_ne!(asker.ask(0, None, size), 1);
        }
    }
}

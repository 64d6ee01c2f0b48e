//! The replies that the newest state has given, for callers who ask the same before it changes.
//!
//! Promise: a kept reply is the very one that would be built: from the same state, for the same
//! request and page, and with the same grants if the reply depends on those. The caller has been let
//! in, and the state shown to be the newest, before this is asked.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use parking_lot::Mutex;
use waggon_protocol::{Encoding, Grants, Payload};
use waggon_state::State;

use crate::wake::{Built, Question};

/// Only encoded replies are kept, because what a value holds cannot be weighed.
const MOST_BYTES: usize = 8 << 20;
const LARGEST: usize = 1 << 20;
/// About what an entry takes besides its texts.
const ENTRY_BYTES: usize = 256;
/// Grants may be large, and are searched one by one.
const MOST_AUDIENCES: usize = 64;

/// A body, and where the next page starts.
type Reply = (Bytes, Option<String>);

struct Audience {
    /// None for anyone.
    grants: Option<Arc<Grants>>,
    encoding: Encoding,
    /// By what was asked.
    replies: BTreeMap<Box<[u8]>, Reply>,
}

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

    fn place_of(&self, question: &Question, encoding: Encoding) -> Option<usize> {
        self.audiences.iter().position(|it| it.encoding == encoding && it.grants == question.grants)
    }
}

/// Once full, it takes no more until the state changes.
#[derive(Default)]
pub(crate) struct KeptReplies(Mutex<Kept>);

impl KeptReplies {
    pub(crate) fn reply(
        self: &Arc<Self>,
        question: Question,
        wants_json: bool,
        build: &mut dyn FnMut() -> Built,
    ) -> Built {
        let wanted = if wants_json { Encoding::Json } else { Encoding::Wire };
        if let Some((body, next_token)) = self.find(&question, wanted) {
            return Ok((Payload::from_kept(wanted, body), next_token));
        }
        let (body, next_token) = build()?;
        let (all, token) = (self.clone(), next_token.clone());
        let body = body.offered(move |encoding, body| all.keep(&question, encoding, body, &token));
        Ok((body, next_token))
    }

    fn find(&self, question: &Question, encoding: Encoding) -> Option<Reply> {
        let kept = Some(self.0.lock()).filter(|kept| kept.is_of(&question.state))?;
        kept.audiences[kept.place_of(question, encoding)?].replies.get(&*question.asked).cloned()
    }

    fn keep(&self, question: &Question, encoding: Encoding, body: &[u8], token: &Option<String>) {
        let Question { state, asked, grants } = question;
        let bytes = ENTRY_BYTES + asked.len() + body.len() + token.as_ref().map_or(0, String::len);
        // Declared first, so that it is freed after the lock is given up.
        let _outdated;
        let mut kept = self.0.lock();
        if !kept.is_of(state) {
            _outdated = std::mem::take(&mut *kept);
            kept.state = Arc::downgrade(state);
        }
        let place = kept.place_of(question, encoding).unwrap_or(kept.audiences.len());
        if bytes > LARGEST || kept.bytes + bytes > MOST_BYTES || place == MOST_AUDIENCES {
            return;
        }
        if place == kept.audiences.len() {
            let replies = BTreeMap::new();
            kept.audiences.push(Audience { grants: grants.clone(), encoding, replies });
        }
        // Copies, because the originals have spare room.
        let reply = (Bytes::copy_from_slice(body), token.clone());
        // Callers who ask at once each build it.
        if kept.audiences[place].replies.insert(asked[..].into(), reply).is_none() {
            kept.bytes += bytes;
        }
    }
}

#[cfg(test)]
mod tests {
    use waggon_protocol::encoding;

    use super::*;

    type Value = (u32, Arc<String>);

    #[derive(Default)]
    struct Asker {
        replies: Arc<KeptReplies>,
        state: Arc<State>,
        wants_json: bool,
        padding: Arc<String>,
        built: u32,
    }

    impl Asker {
        /// Which build gave the reply.
        fn ask(&mut self, asked: usize, grants: Option<Grants>) -> u32 {
            let (asked, grants) = (asked.to_le_bytes().into(), grants.map(Arc::new));
            let question = Question { state: self.state.clone(), asked, grants };
            let reply = self.replies.reply(question, self.wants_json, &mut || {
                self.built += 1;
                Ok((Payload::new((self.built, self.padding.clone())), Some(self.built.to_string())))
            });
            let (body, next_token) = reply.unwrap();
            let (number, _): Value = match self.wants_json {
                true => serde_json::from_slice(&body.to_json::<Value>().unwrap()).unwrap(),
                false => encoding::from_slice(&body.encode().unwrap()).unwrap(),
            };
            assert_eq!(next_token, Some(number.to_string()));
            number
        }

        fn padded(size: usize) -> Self {
            Self { padding: Arc::new("x".repeat(size)), ..Self::default() }
        }
    }

    #[test]
    fn a_reply_is_kept_only_for_the_same_question_grants_encoding_and_state() {
        let mut asker = Asker::default();
        assert_eq!([0, 1, 0, 1].map(|asked| asker.ask(asked, None)), [1, 2, 1, 2]);
        let callers = [Grants::everything(), Grants::default(), Grants::everything()];
        assert_eq!(callers.map(|grants| asker.ask(0, Some(grants))), [3, 4, 3]);
        asker.wants_json = true;
        assert_eq!([0, 0].map(|asked| asker.ask(asked, None)), [5, 5]);
        asker.state = Arc::default();
        assert_eq!([0, 0].map(|asked| asker.ask(asked, None)), [6, 6]);
    }

    #[test]
    fn kept_replies_are_bounded_and_hold_no_value() {
        let mut asker = Asker::padded(LARGEST);
        assert_ne!(asker.ask(0, None), asker.ask(0, None));

        let (mut asker, fitting) = (Asker::padded(LARGEST - 2 * ENTRY_BYTES), MOST_BYTES / LARGEST);
        (0..fitting).for_each(|asked| _ = asker.ask(asked, None));
        assert_ne!(asker.ask(fitting, None), asker.ask(fitting, None));
        assert_eq!([0, fitting - 1].map(|asked| asker.ask(asked, None) as usize), [1, fitting]);
        assert_eq!(Arc::strong_count(&asker.padding), 1);
    }

    #[test]
    fn a_reply_that_was_built_twice_counts_once() {
        let replies = KeptReplies::default();
        let question = Question { state: Arc::default(), asked: Vec::new(), grants: None };
        (0..2).for_each(|_| replies.keep(&question, Encoding::Json, b"[]", &None));
        assert_eq!(replies.0.lock().bytes, ENTRY_BYTES + 2);
    }
}

//! A machine that keeps a list of numbers, and a service in front of it.

use std::io::{Read, Write};
use std::sync::Arc;

use futures::future::{BoxFuture, pending};
use futures::stream::StreamExt;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use waggon_model::Epoch;
use waggon_protocol::{
    Answer, Call, Caller, Error, Need, Request, Served, Service, encoding, request,
};

use crate::{Cluster, Machine, MachineError, Outcome, Snapshot};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct List {
    pub(crate) numbers: Vec<u64>,
    pub(crate) epoch: Option<Epoch>,
}

#[derive(Default)]
pub(crate) struct Toy {
    list: List,
    pub(crate) published: Arc<Mutex<List>>,
}

impl Machine for Toy {
    fn apply(&mut self, _: u64, command: &[u8]) -> Result<Outcome, MachineError> {
        self.list.numbers.push(u64::from_le_bytes(command.try_into()?));
        Ok(Box::new(self.list.numbers.len()))
    }

    fn publish(&mut self) {
        *self.published.lock() = self.list.clone();
    }

    fn snapshot(&self) -> Box<dyn Snapshot> {
        Box::new(self.list.clone())
    }

    fn restore(&mut self, snapshot: &mut dyn Read) -> Result<(), MachineError> {
        self.list = encoding::read(snapshot)?;
        Ok(())
    }

    fn import(&mut self, epoch: Epoch, snapshot: &mut dyn Read) -> Result<(), MachineError> {
        self.restore(snapshot).map(|()| self.renew_epoch(epoch))
    }

    fn renew_epoch(&mut self, epoch: Epoch) {
        self.list.epoch = Some(epoch);
    }
}

impl Snapshot for List {
    fn write(&self, out: &mut dyn Write) -> Result<(), MachineError> {
        Ok(encoding::write(out, self)?)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Ask {
    Push(u64),
    Count,
    /// Answers with its input as its output.
    Echo,
    /// Never answers. The server counts such calls while they last.
    Hang,
    /// The server sends `Count` to the client.
    CallBack,
}

request!(Ask -> usize, |it| match it {
    Ask::Push(_) => Served::Leader,
    Ask::Count => Served::Reader,
    _ => Served::Server,
}, Need::Nothing);

#[derive(Clone)]
pub(super) struct ToyServer {
    pub(super) cluster: Arc<Cluster>,
    pub(super) list: Arc<Mutex<List>>,
    /// Each hanging call holds a clone.
    pub(super) hanging: Arc<Arc<()>>,
}

impl ToyServer {
    async fn serve(&self, call: Call) -> Result<Answer, Error> {
        let cluster = &self.cluster;
        if let Some(region) = call.options.region.clone()
            && region != cluster.me().profile.region
        {
            return cluster.to_region(region).call(call).await;
        }
        if call.served != Served::Server && !cluster.is_leader() {
            return cluster.to_leader().call(call).await;
        }
        assert_eq!(call.name, Ask::NAME);
        match (call.body.take()?, call.caller) {
            (Ask::Push(number), _) => {
                let outcome = cluster.propose(number.to_le_bytes().to_vec().into()).await?;
                Ok(Answer::new(*outcome.downcast::<usize>().unwrap()))
            }
            (Ask::Count, _) => {
                cluster.read_barrier().await?;
                Ok(Answer::new(self.list.lock().numbers.len()))
            }
            (Ask::Echo, _) => {
                Ok(Answer { output: call.input.map(StreamExt::boxed), ..Answer::new(0_usize) })
            }
            (Ask::Hang, _) => {
                let _counted = Arc::clone(&*self.hanging);
                pending().await
            }
            (Ask::CallBack, Caller::Client { back, .. }) => {
                back.ask(Ask::Count).await.map(Answer::new)
            }
            (Ask::CallBack, _) => Err(Error::denied()),
        }
    }
}

impl Service for ToyServer {
    fn call(&self, call: Call) -> BoxFuture<'_, Result<Answer, Error>> {
        Box::pin(self.serve(call))
    }
}

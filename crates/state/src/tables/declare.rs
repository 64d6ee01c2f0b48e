//! What a table must declare, and the macro that derives the rest from the list of tables.

use std::sync::Arc;

use imbl::OrdMap;

use super::{Change, Delta, State};

/// What the row type of every table says about itself.
pub(crate) trait Row: Sized {
    type Key: Ord + Clone;

    fn key(&self) -> Self::Key;

    /// Brings the indexes in line after `old` was replaced by `new`. One of the two may be absent.
    fn reindex(state: &mut State, old: Option<&Arc<Self>>, new: Option<&Arc<Self>>);
}

/// A row type that is in the list of tables.
pub(crate) trait Listed: Row {
    fn table(state: &mut State) -> &mut OrdMap<Self::Key, Arc<Self>>;
}

/// A row type that has a variant of [`Change`] to itself.
pub(crate) trait Announced: Listed {
    fn change(delta: Delta<Self>) -> Change;
}

/// What a snapshot holds of one row. Most often that is the row itself.
pub(crate) trait Saved<R> {
    fn save(row: &Arc<R>, state: &State) -> Self;

    fn load(self, state: &mut State) -> Arc<R>;
}

impl<R> Saved<R> for Arc<R> {
    fn save(row: &Arc<R>, _: &State) -> Self {
        row.clone()
    }

    fn load(self, _: &mut State) -> Arc<R> {
        self
    }
}

impl State {
    /// Adds or replaces a row, keeps the indexes in line, and returns the old row.
    pub(crate) fn store<R: Listed>(&mut self, new: &Arc<R>) -> Option<Arc<R>> {
        let old = R::table(self).insert(new.key(), new.clone());
        R::reindex(self, old.as_ref(), Some(new));
        old
    }

    /// Removes a row, keeps the indexes in line, and returns the row.
    pub(crate) fn discard<R: Listed>(&mut self, key: &R::Key) -> Option<Arc<R>> {
        let old = R::table(self).remove(key)?;
        R::reindex(self, Some(&old), None);
        Some(old)
    }
}

/// Makes [`State`], [`Change`], `Table` and `Record`, and saves and restores every table.
///
/// An entry names the field and the row type, which implements [`Row`]. Then it has two clauses:
///
/// - `saved as Variant(Type), "Label";` gives its record in a snapshot, and what `operator snapshot
///   inspect` calls those. `saved within Variant;` says that another record carries the rows.
/// - `announced as Variant, index Name = N, removal_index: BOOL;` gives its change, and the table
///   index that blocking queries wait on. Without `= N` it shares an index. `removal_index` says
///   whether a removal moves [`State::index_of_row`], which reads of single rows need.
///   `announced with Variant;` says that readers hear of the rows through another change.
macro_rules! tables {
    ($(
        $(#[$doc:meta])*
        $field:ident: $row:ty {
            saved $(as $record:ident($saved:ty), $label:literal)? $(within $carrier:ident)?;
            announced
                $(as $change:ident, index $index:ident $(= $order:literal)?,
                    removal_index: $moves_removal_index:literal)?
                $(with $other_change:ident)?;
        }
    )*) => {
        /// The replicated state of one region. A clone is a snapshot, and copies only pointers.
        #[derive(Clone, Default, PartialEq)]
        pub struct State {
            pub(crate) header: Header,
            $($(#[$doc])* pub(crate) $field: OrdMap<<$row as Row>::Key, Arc<$row>>,)*
            /// A node's secret is kept apart from its row, so that no change or reply carries it.
            pub(crate) node_secrets: OrdMap<NodeId, Secret>,
            pub(crate) indexes: Indexes,
        }

        /// What applying a command did to one row. All that reacts to the state follows these.
        #[derive(Clone, Debug)]
        pub enum Change {
            $($($change(Delta<$row>),)?)*
            /// The summary of this job changed.
            Summary(JobKey),
            /// An allocation has begun or ceased to hold this volume.
            Claims(waggon_model::storage::VolumeKey),
            /// A server's entry in the catalog changed.
            Server(Delta<ListedServer>),
            /// The agents' own service of this name changed.
            AgentService(smol_str::SmolStr),
            /// The scheduler's settings changed, or the region's identity, leader or feature level.
            Settings,
        }

        /// A group of rows that has one index, on which a blocking query can wait.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub enum Table {
            $($($($index = $order,)?)?)*
            Settings = 10,
        }

        /// One item of a snapshot.
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub enum Record {
            Header(Header),
            $($($record($saved),)?)*
        }

        impl Change {
            /// Returns the table whose index this change moves.
            pub fn table(&self) -> Table {
                match self {
                    $($(Self::$change(_) => Table::$index,)?)*
                    Self::Summary(_) => Table::Jobs,
                    Self::Claims(_) => Table::Volumes,
                    Self::Server(_) => Table::Nodes,
                    Self::AgentService(_) => Table::Services,
                    Self::Settings => Table::Settings,
                }
            }

            /// Says whether it removes a row whose readers learn that by the header's removal index.
            pub(crate) fn is_removal(&self) -> bool {
                match self {
                    $($(Self::$change(Delta::Removed(_)) => $moves_removal_index,)?)*
                    _ => false,
                }
            }
        }

        impl Record {
            /// Returns what operators are told that such records are. The header has no label.
            pub fn label(&self) -> Option<&'static str> {
                match self {
                    Self::Header(_) => None,
                    $($(Self::$record(_) => Some($label),)?)*
                }
            }
        }

        impl State {
            /// Returns the whole state as a snapshot holds it. Indexes are left out, and are rebuilt.
            pub fn records(&self) -> impl Iterator<Item = Record> {
                std::iter::once(Record::Header(self.saved_header()))
                    $($(.chain(self.$field.values().map(move |row| {
                        Record::$record(<$saved as Saved<$row>>::save(row, self))
                    })))?)*
            }

            fn load(&mut self, record: Record) {
                match record {
                    Record::Header(header) => self.load_header(header),
                    $($(Record::$record(saved) => {
                        let row = <$saved as Saved<$row>>::load(saved, self);
                        self.store(&row);
                    })?)*
                }
            }
        }

        $(
            // An entry that leaves a clause empty fails here.
            const _: [&str; 1] = [$(stringify!($record),)? $(stringify!($carrier),)?];
            const _: [&str; 1] = [$(stringify!($change),)? $(stringify!($other_change),)?];

            impl Listed for $row {
                fn table(state: &mut State) -> &mut OrdMap<Self::Key, Arc<Self>> {
                    &mut state.$field
                }
            }

            $(impl Announced for $row {
                fn change(delta: Delta<Self>) -> Change {
                    Change::$change(delta)
                }
            })?
        )*
    };
}

pub(super) use tables;

//! The command line. Commands speak only the HTTP API, as any other tool does.

#[macro_use]
extern crate waggon_support;

#[macro_use]
mod output;

mod acl;
mod agent_state;
mod alloc;
mod command;
mod config;
mod connection;
mod deployment;
mod dev;
mod eval;
mod explain;
mod flags;
mod fmt;
mod format;
mod help;
mod intention;
mod job;
mod join_token;
mod listings;
mod lookup;
mod monitor;
mod namespaces;
mod node;
mod operator;
mod plugin;
mod scaling;
mod scheduler;
mod server;
mod service;
mod status;
mod tls;
mod ui;
mod var;
mod volume;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use waggon_agent::{AgentCommand, Doctor};
use waggon_model::{NOMAD_VERSION, VERSION};

use self::command::{Command, Exit, report};
use self::connection::{Connection, ConnectionFlags};
use self::dev::DevCommand;

/// A cluster workload orchestrator that runs Nomad's jobs.
///
/// Flags may be written as -flag or --flag.
#[derive(Parser)]
#[command(name = "waggon", bin_name = "waggon", args_override_self = true)]
enum Cli {
    /// Run jobs on a throwaway agent, and show their addresses and output
    Dev(DevCommand),
    /// Run a server, a client or both
    Agent(Box<AgentCommand>),
    /// Run, stop and inspect jobs
    Job(Family<job::JobCommand>),
    /// Inspect allocations, with their logs and files
    Alloc(Family<alloc::AllocCommand>),
    /// Inspect and maintain nodes
    Node(Family<node::NodeCommand>),
    /// Inspect evaluations
    Eval(Family<eval::EvalCommand>),
    /// Follow and steer rollouts
    Deployment(Family<deployment::DeploymentCommand>),
    /// Store and read secrets and settings
    Var(Family<var::VarCommand>),
    /// Make, inspect and delete CSI volumes and host volumes
    Volume(Family<volume::VolumeCommand>),
    /// Inspect CSI plugins
    Plugin(Family<plugin::PluginCommand>),
    /// Inspect the service catalog
    Service(Family<service::ServiceCommand>),
    /// Decide which services may call which in the mesh
    Intention(Family<intention::IntentionCommand>),
    /// Inspect scaling policies
    Scaling(Family<scaling::ScalingCommand>),
    /// Manage namespaces
    Namespace(Family<namespaces::NamespaceCommand>),
    /// Limit the CPU and memory of namespaces
    Quota(Family<namespaces::QuotaCommand>),
    /// Manage tokens, policies, roles and ways to log in
    Acl(Family<acl::AclCommand>),
    /// Trade a JWT for a token
    Login(Single<acl::logins::Login>),
    /// List, join and remove servers
    Server(Family<server::ServerCommand>),
    /// Manage the tokens that let new machines join
    JoinToken(Family<join_token::JoinTokenCommand>),
    /// Maintain the cluster: Raft, autopilot, snapshots and keys
    Operator(Family<operator::OperatorCommand>),
    /// Make a certificate authority and certificates
    #[command(subcommand)]
    Tls(tls::TlsCommand),
    /// Print the address of the web UI, and open it
    Ui(Single<ui::Ui>),
    /// Show an agent's figures
    AgentInfo(Single<agent_state::AgentInfo>),
    /// Follow an agent's log
    Monitor(Single<agent_state::Monitor>),
    /// Show where each address, port and name came from, and why work waits
    Explain(Family<explain::ExplainCommand>),
    /// Check this host against an agent's configuration
    Doctor(Doctor),
    /// Collect garbage now
    System(Family<scheduler::SystemCommand>),
    /// Show the jobs, or whatever has an ID that starts with a prefix
    Status(Single<status::Status>),
    /// Check an agent's configuration
    #[command(subcommand)]
    Config(config::ConfigCommand),
    /// Lay out job files and agent configuration in the usual style
    Fmt(fmt::Fmt),
    /// Short for `job validate`
    Validate(Single<job::validate::Validate>),
    /// Short for `job run`
    Run(Single<job::run::Run>),
    /// Short for `job plan`
    Plan(Single<job::plan::Plan>),
    /// Short for `job stop`
    Stop(Single<job::stop::Stop>),
    /// Short for `alloc logs`
    Logs(Single<alloc::logs::Logs>),
    /// Short for `alloc exec`
    Exec(Single<alloc::exec::Exec>),
    /// Short for `job action`
    Action(Single<job::action::Action>),
    #[command(hide = true)]
    Fs(Single<alloc::fs::Fs>),
    #[command(hide = true)]
    Inspect(Single<job::inspect::Inspect>),
    #[command(hide = true)]
    Init(job::init::Init),
    /// Print a script that completes commands and flags in a shell
    Completion(help::Completion),
    /// Show the version
    #[command(long_flag = "version", short_flag = 'v')]
    Version,
}

#[derive(Args)]
struct Single<C: Args> {
    #[command(flatten)]
    command: C,
    #[command(flatten)]
    target: ConnectionFlags,
}

#[derive(Args)]
struct Family<C: Subcommand> {
    #[command(subcommand)]
    command: C,
    #[command(flatten)]
    target: ConnectionFlags,
}

impl<C: Args + Command> Single<C> {
    fn run(self) -> Result<Exit> {
        self.command.run(&Connection::new(self.target)?)
    }
}

impl<C: Subcommand + Command> Family<C> {
    fn run(self) -> Result<Exit> {
        self.command.run(&Connection::new(self.target)?)
    }
}

impl Cli {
    fn run(self) -> Result<Exit> {
        match self {
            Self::Dev(command) => command.run().map(|()| Exit::OK),
            Self::Agent(command) => command.run().map(|()| Exit::OK),
            Self::Job(command) => command.run(),
            Self::Alloc(command) => command.run(),
            Self::Node(command) => command.run(),
            Self::Eval(command) => command.run(),
            Self::Deployment(command) => command.run(),
            Self::Var(command) => command.run(),
            Self::Volume(command) => command.run(),
            Self::Plugin(command) => command.run(),
            Self::Service(command) => command.run(),
            Self::Intention(command) => command.run(),
            Self::Scaling(command) => command.run(),
            Self::Namespace(command) => command.run(),
            Self::Quota(command) => command.run(),
            Self::Acl(command) => command.run(),
            Self::Login(command) => command.run(),
            Self::Server(command) => command.run(),
            Self::JoinToken(command) => command.run(),
            Self::Operator(command) => command.run(),
            Self::Tls(command) => command.run().map(|()| Exit::OK),
            Self::Ui(command) => command.run(),
            Self::AgentInfo(command) => command.run(),
            Self::Monitor(command) => command.run(),
            Self::Status(command) => command.run(),
            Self::Config(command) => command.run(),
            Self::Fmt(command) => command.run(),
            Self::Validate(command) => command.run(),
            Self::Explain(command) => command.run(),
            Self::Doctor(command) => command.run().map(|()| Exit::OK),
            Self::System(command) => command.run(),
            Self::Plan(command) => command.run(),
            Self::Run(command) => command.run(),
            Self::Stop(command) => command.run(),
            Self::Logs(command) => command.run(),
            Self::Exec(command) => command.run(),
            Self::Action(command) => command.run(),
            Self::Fs(command) => command.run(),
            Self::Inspect(command) => command.run(),
            Self::Init(command) => command.write(),
            Self::Completion(command) => {
                command.print(Self::command());
                Ok(Exit::OK)
            }
            Self::Version => {
                say!("waggon v{VERSION}\nCompatible with Nomad {NOMAD_VERSION}");
                Ok(Exit::OK)
            }
        }
    }
}

/// Runs the command that the program's arguments name.
pub fn run(arguments: Vec<OsString>) -> ExitCode {
    let all = || parse(help::with_examples(Cli::command()), &arguments);
    match parse_agent(&arguments).map_or_else(all, Ok) {
        Ok(cli) => cli.run().unwrap_or_else(|error| report(&error, Exit::FAILED)).0.into(),
        Err(error) => {
            let _ = error.print();
            // The code is not clap's 2, which scripts take for work that could not be placed.
            u8::from(error.use_stderr()).into()
        }
    }
}

fn parse(mut command: clap::Command, arguments: &[OsString]) -> Result<Cli, clap::Error> {
    command.build();
    let arguments = flags::with_two_dashes(&command, arguments.to_vec());
    Cli::from_arg_matches(&command.try_get_matches_from(arguments)?)
}

/// Describing every command takes 4 MB, which an agent's heap would keep. Help and mistakes are
/// left to the whole description.
fn parse_agent(arguments: &[OsString]) -> Option<Cli> {
    arguments.get(1).filter(|name| *name == "agent")?;
    let agent = AgentCommand::augment_args(clap::Command::new("agent"));
    parse(clap::Command::new("waggon").args_override_self(true).subcommand(agent), arguments).ok()
}

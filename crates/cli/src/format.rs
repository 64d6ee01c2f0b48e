//! The flags that many commands share: `-json` and `-t`, and those that filter and page a list.

use anyhow::{Context, Result};
use reqwest::blocking::Response;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::connection::{Body, Call, Request};
use crate::output::{self, Row};

#[derive(Clone, Default, clap::Args)]
pub(crate) struct Format {
    /// Print the API's JSON
    #[arg(long, conflicts_with = "go_template")]
    json: bool,
    /// Print it through this Go template
    #[arg(short = 't', value_name = "TEMPLATE")]
    go_template: Option<String>,
}

impl Format {
    /// Whether data is asked for in place of text for people.
    pub(crate) fn is_data(&self) -> bool {
        self.json || self.go_template.is_some()
    }

    pub(crate) fn print(&self, value: &impl Serialize) -> Result<()> {
        match &self.go_template {
            Some(template) => print_template(template, value),
            None => output::json(value),
        }
    }

    /// Prints the answer as data if that is asked for, and otherwise hands it to `show`.
    pub(crate) fn or<T: DeserializeOwned>(
        &self,
        answer: Body<T>,
        show: impl FnOnce(T),
    ) -> Result<()> {
        match self.is_data() {
            true => self.print(&answer.value()?),
            false => answer.decode().map(show),
        }
    }
}

impl Format {
    pub(crate) fn one<T: Serialize>(&self, record: &T, facts: fn(&T) -> Vec<Row>) -> Result<()> {
        if self.is_data() {
            return self.print(record);
        }
        output::facts(facts(record));
        Ok(())
    }

    pub(crate) fn list<T: Serialize>(
        &self,
        all: Vec<T>,
        titles: &str,
        row: impl Fn(&T) -> Row,
    ) -> Result<()> {
        if self.is_data() {
            return self.print(&all);
        }
        output::table(titles, all.iter().map(row));
        Ok(())
    }
}

pub(crate) fn print_template(template: &str, value: &impl Serialize) -> Result<()> {
    print_json_through(template, &serde_json::to_vec(value)?)
}

fn print_json_through(template: &str, json: &[u8]) -> Result<()> {
    let data: Value = serde_json::from_slice(json)?;
    let text = waggon_template::render_data(template, &data, output::now().to_jiff());
    say!("{}", text.context("cannot use the template")?);
    Ok(())
}

#[derive(Clone, Default, clap::Args)]
pub(crate) struct Paging {
    /// Show only what fits an expression, such as 'Status == "running"'
    #[arg(long)]
    filter: Option<String>,
    /// Show at most this many
    #[arg(long)]
    per_page: Option<u32>,
    /// Go on where an earlier page ended
    #[arg(long)]
    page_token: Option<String>,
}

impl Paging {
    pub(crate) fn is_set(&self) -> bool {
        self.filter.is_some() || self.per_page.is_some() || self.page_token.is_some()
    }

    pub(crate) fn read<T: DeserializeOwned>(&self, call: Call<'_, T>) -> Result<T> {
        self.fetch(call)?.decode()
    }

    pub(crate) fn fetch<T>(&self, call: Call<'_, T>) -> Result<Body<T>> {
        Body::of(self.send(call.untyped())?, "cannot read the answer".into())
    }

    /// Says on standard error how to get the next page, if there is one.
    fn send(&self, request: Request<'_>) -> Result<Response> {
        let request = request.with_some("filter", self.filter.as_ref());
        let request = request.with_some("per_page", self.per_page);
        let response = request.with_some("next_token", self.page_token.as_ref()).send()?;
        if let Some(token) = response.headers().get("X-Nomad-NextToken") {
            let token = String::from_utf8_lossy(token.as_bytes());
            complain!("There is more. For the next page, add -page-token {token}");
        }
        Ok(response)
    }
}

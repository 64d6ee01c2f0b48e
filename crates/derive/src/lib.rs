//! Declares a block of the job or agent language once.
//!
//! From one struct, `#[block]` derives the JSON form, the defaults, the schema that drives parsing,
//! and the interpolation pass. So a new key cannot be known to one of them and missed by another.

use heck::ToUpperCamelCase;
use proc_macro2::TokenStream;
use quote::{format_ident, quote};
use syn::{Expr, Field, Fields, Ident, ItemStruct, LitStr, Type, parse_macro_input};

/// Makes a struct a block. Each field is a key, and becomes a constant such as `Task::DRIVER`.
///
/// | On the struct | Meaning |
/// |---|---|
/// | `zeroed` | A submitted job shows unset scalars as `""`, `0` or `false`, not as `null` |
/// | `config` | Part of the agent's configuration, so never interpolated |
///
/// | In `#[key(...)]` | Meaning |
/// |---|---|
/// | `hcl = "x"`, `json = "X"` | The names, where they are not the field's, in snake or Pascal case |
/// | `default = expr` | The value when unset |
/// | `label` | Written after the block's name, as in `task "web"` |
/// | `json_only` | Files cannot set it |
/// | `submitted` | Accepted in a submitted job, but not a field of the complete one |
/// | `shorthand` | Only files can set it, and the parser rewrites it to other keys |
/// | `zeroed`, `nullable` | Overrides the struct's `zeroed` |
/// | `since = "1.8"` | The Nomad release that added it, if later than 1.6 |
#[proc_macro_attribute]
pub fn block(
    options: proc_macro::TokenStream,
    item: proc_macro::TokenStream,
) -> proc_macro::TokenStream {
    let (mut zeroed, mut config) = (false, false);
    let parser = syn::meta::parser(|option| {
        match option.path.require_ident()?.to_string().as_str() {
            "zeroed" => zeroed = true,
            "config" => config = true,
            _ => return Err(option.error("expected `zeroed` or `config`")),
        }
        Ok(())
    });
    parse_macro_input!(options with parser);
    let item = parse_macro_input!(item as ItemStruct);
    expand(item, zeroed, config).unwrap_or_else(syn::Error::into_compile_error).into()
}

struct Key {
    field: Field,
    name: Ident,
    constant: Ident,
    hcl: String,
    json: String,
    default: Option<Expr>,
    since: Option<String>,
    label: bool,
    json_only: bool,
    submitted: bool,
    shorthand: bool,
    zeroed: bool,
}

impl Key {
    fn parse(mut field: Field, zeroed: bool) -> syn::Result<Self> {
        let name = field.ident.clone().expect("the fields are named");
        let (options, others): (Vec<_>, _) =
            field.attrs.drain(..).partition(|attribute| attribute.path().is_ident("key"));
        field.attrs = others;
        let mut key = Key {
            constant: format_ident!("{}", name.to_string().to_uppercase()),
            hcl: name.to_string(),
            json: name.to_string().to_upper_camel_case(),
            zeroed: zeroed && !is_option(&field.ty),
            field,
            name,
            default: None,
            since: None,
            label: false,
            json_only: false,
            submitted: false,
            shorthand: false,
        };
        for attribute in options {
            attribute.parse_nested_meta(|option| {
                match option.path.require_ident()?.to_string().as_str() {
                    "hcl" => key.hcl = option.value()?.parse::<LitStr>()?.value(),
                    "json" => key.json = option.value()?.parse::<LitStr>()?.value(),
                    "since" => key.since = Some(option.value()?.parse::<LitStr>()?.value()),
                    "default" => key.default = Some(option.value()?.parse()?),
                    "label" => key.label = true,
                    "json_only" => key.json_only = true,
                    "submitted" => key.submitted = true,
                    "shorthand" => key.shorthand = true,
                    "zeroed" => key.zeroed = true,
                    "nullable" => key.zeroed = false,
                    _ => return Err(option.error("unknown option of `key`")),
                }
                Ok(())
            })?;
        }
        Ok(key)
    }

    fn is_field(&self) -> bool {
        !self.submitted && !self.shorthand
    }

    fn declaration(&self) -> TokenStream {
        let Key { constant, hcl, json, label, .. } = self;
        let ty = &self.field.ty;
        let in_hcl = !self.json_only;
        let in_json = !self.shorthand;
        let stored = self.is_field();
        let zeroed = self.zeroed && self.since.is_none();
        let since = self.since.as_ref().map_or(quote!(None), |since| quote!(Some(#since)));
        quote! {
            pub const #constant: &'static ::waggon_model::schema::Key = &::waggon_model::schema::Key {
                hcl: #hcl, json: #json, in_hcl: #in_hcl, in_json: #in_json, stored: #stored,
                label: #label, zeroed: #zeroed, since: #since,
                kind: <#ty as ::waggon_model::schema::Typed>::KIND,
            };
        }
    }
}

fn is_option(ty: &Type) -> bool {
    matches!(ty, Type::Path(ty) if ty.path.segments.last().is_some_and(|last| last.ident == "Option"))
}

fn expand(item: ItemStruct, zeroed: bool, config: bool) -> syn::Result<TokenStream> {
    let ItemStruct { attrs, vis, ident, fields: Fields::Named(fields), .. } = item else {
        return Err(syn::Error::new_spanned(item, "a block has named fields"));
    };
    let keys = fields.named.into_iter().map(|field| Key::parse(field, zeroed));
    let keys = keys.collect::<syn::Result<Vec<_>>>()?;
    let stored: Vec<_> = keys.iter().filter(|key| key.is_field()).collect();

    let fields =
        stored.iter().map(|Key { field, json, .. }| quote!(#[serde(rename = #json)] #field));
    let defaults = stored.iter().map(|Key { name, default, .. }| match default {
        Some(default) => quote!(#name: #default),
        None => quote!(#name: Default::default()),
    });
    let declarations = keys.iter().map(Key::declaration);
    let constants = keys.iter().map(|key| &key.constant);
    let interpolation = (!config).then(|| interpolation(&ident, &stored));
    let name = ident.to_string();
    Ok(quote! {
        #(#attrs)*
        #[derive(Clone, Debug, PartialEq, ::serde::Serialize, ::serde::Deserialize)]
        #[serde(default)]
        #vis struct #ident { #(#fields),* }

        impl Default for #ident {
            fn default() -> Self { Self { #(#defaults),* } }
        }

        impl #ident {
            #(#declarations)*
            pub const SCHEMA: &'static ::waggon_model::schema::Block =
                &::waggon_model::schema::Block {
                    name: #name,
                    keys: &[#(Self::#constants),*],
                    defaults: || ::serde_json::to_value(Self::default()).unwrap_or_default(),
                };
        }

        impl ::waggon_model::schema::Typed for #ident {
            const KIND: ::waggon_model::schema::Kind = ::waggon_model::schema::Kind::Block(Self::SCHEMA);
        }

        #interpolation
    })
}

fn interpolation(block: &Ident, keys: &[&Key]) -> TokenStream {
    let visits = keys
        .iter()
        .map(|Key { name, constant, .. }| quote!(visitor.key(Self::#constant, &mut self.#name);));
    let label = keys.iter().find(|key| key.label).map(
        |Key { name, .. }| quote!(fn label(&self) -> Option<&str> { Some(self.#name.as_str()) }),
    );
    quote! {
        impl ::waggon_model::interpolation::Interpolate for #block {
            fn visit(&mut self, visitor: &mut ::waggon_model::interpolation::Visitor<'_>) {
                let _ = &visitor;
                #(#visits)*
            }
            #label
        }
    }
}

//! The values of a `--sweep` flag.

/// Splits at the commas that stand outside brackets and quotes. Quotes around a whole value are dropped.
pub fn values(list: &str) -> Result<Vec<String>, String> {
    let (mut values, mut start) = (Vec::new(), 0);
    let (mut open_brackets, mut open_quote) = (Vec::new(), None);
    let mut previous = ',';
    for (index, character) in list.char_indices() {
        match character {
            _ if open_quote == Some(character) && previous != '\\' => open_quote = None,
            _ if open_quote.is_some() => {}
            // Within a word, it is an apostrophe or an inch mark.
            '"' | '\'' if !previous.is_alphanumeric() => open_quote = Some(character),
            '(' => open_brackets.push(')'),
            '[' => open_brackets.push(']'),
            '{' => open_brackets.push('}'),
            ')' | ']' | '}' if open_brackets.pop() != Some(character) => return Err(unbalanced(character)),
            ',' if open_brackets.is_empty() => {
                values.push(unquoted(&list[start..index]));
                start = index + 1;
            }
            _ => {}
        }
        previous = character;
    }
    if let Some(missing) = open_quote.or(open_brackets.pop()) {
        return Err(unbalanced(missing));
    }
    values.push(unquoted(&list[start..]));
    Ok(values)
}

fn unbalanced(character: char) -> String {
    format!("a {character} is missing or has no partner, so it is unclear where a value ends. Put that value in quotes")
}

fn unquoted(value: &str) -> String {
    let value = value.trim();
    let inner = |quote| value.strip_prefix(quote)?.strip_suffix(quote).filter(|inner| !inner.contains(quote));
    inner('"').or(inner('\'')).unwrap_or(value).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commas_separate_only_outside_brackets_and_quotes() {
        for (list, expected) in [
            ("1e-3, 1e-4", &["1e-3", "1e-4"][..]),
            ("[64,64],[128,128]", &["[64,64]", "[128,128]"]),
            ("(0.9, 0.99),none", &["(0.9, 0.99)", "none"]),
            (r#"{"a":[1,2],"b":"}"},{}"#, &[r#"{"a":[1,2],"b":"}"}"#, "{}"]),
            (r#""64,64", '1,2',":)""#, &["64,64", "1,2", ":)"]),
            ("it's,don't", &["it's", "don't"]),
        ] {
            assert_eq!(values(list).unwrap(), expected);
        }
    }

    #[test]
    fn a_list_whose_values_have_no_clear_end_is_refused() {
        for list in ["[64,64", "64],1", "[1,2),3", "\"a,b"] {
            assert!(values(list).is_err(), "{list}");
        }
    }
}

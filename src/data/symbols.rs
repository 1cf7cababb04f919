//! A sequence of small integers, stored in one byte each or, if they need it, two.

use std::ops::Range;

use crate::error::Result;
use crate::host_memory::TryReserve;

/// The number of distinct symbols that fit in one byte.
const MAX_NARROW_SYMBOLS: usize = 256;

#[derive(Clone, Default)]
pub(super) struct Symbols {
    bytes: Vec<u8>,
    is_wide: bool,
}

impl Symbols {
    pub fn from_wide(symbols: &[u16]) -> Self {
        Self {
            bytes: symbols.iter().copied().flat_map(u16::to_le_bytes).collect(),
            is_wide: true,
        }
    }

    pub fn len(&self) -> usize {
        self.bytes.len() >> usize::from(self.is_wide)
    }

    #[inline]
    pub fn get(&self, position: u32) -> usize {
        if self.is_wide {
            let (pairs, _) = self.bytes.as_chunks();
            u16::from_le_bytes(pairs[position as usize]).into()
        } else {
            self.bytes[position as usize].into()
        }
    }

    #[inline]
    pub fn set(&mut self, position: u32, symbol: usize) {
        if self.is_wide {
            let (pairs, _) = self.bytes.as_chunks_mut();
            pairs[position as usize] = (symbol as u16).to_le_bytes();
        } else {
            self.bytes[position as usize] = symbol as u8;
        }
    }

    pub fn truncate(&mut self, len: u32) {
        (self.bytes).truncate((len as usize) << usize::from(self.is_wide));
    }

    /// Returns the first position of `symbol` in `range`.
    pub fn find(&self, symbol: usize, mut range: Range<u32>) -> Option<u32> {
        if self.is_wide {
            return range.find(|position| self.get(*position) == symbol);
        }
        let bytes = self.bytes.get(range.start as usize..range.end as usize)?;
        Some(range.start + memchr::memchr(symbol as u8, bytes)? as u32)
    }

    /// Reserves memory for `additional` symbols that are less than `symbol_count`. A reallocation
    /// grows to `expected_len` symbols.
    pub fn reserve(
        &mut self,
        additional: usize,
        symbol_count: usize,
        expected_len: usize,
    ) -> Result<()> {
        let is_wide = symbol_count > MAX_NARROW_SYMBOLS;
        let symbol_size = 1 + usize::from(is_wide);
        let additional_bytes = (self.len() + additional) * symbol_size - self.bytes.len();
        let expected_bytes = expected_len.saturating_mul(symbol_size);
        (self.bytes).try_reserve_checked(additional_bytes, expected_bytes, "the text")?;
        if is_wide && !self.is_wide {
            self.widen();
        }
        Ok(())
    }

    /// Appends symbols for which [`reserve`](Self::reserve) was called.
    pub fn extend(&mut self, symbols: impl Iterator<Item = u16>) {
        if self.is_wide {
            self.bytes.extend(symbols.flat_map(u16::to_le_bytes));
        } else {
            self.bytes.extend(symbols.map(|symbol| symbol as u8));
        }
    }

    /// Converts to two bytes in place, from the end, so that no unread symbol is overwritten.
    fn widen(&mut self) {
        let len = self.bytes.len();
        self.bytes.resize(2 * len, 0);
        self.is_wide = true;
        for index in (0..len).rev() {
            self.set(index as u32, self.bytes[index].into());
        }
    }
}

// A reply's Markdown as elements. HTML stays text, and an image becomes a link, so nothing runs or loads.

import { codeBlock, element, patch } from "./elements.js";
import { alignFences } from "./fences.js";
import MarkdownIt from "./vendor/markdown-it.js";

const UNSPACED = "\\p{sc=Han}\\p{sc=Hiragana}\\p{sc=Katakana}\\p{sc=Thai}\\u3000-\\u303f\\uff00-\\uffef";
const WORD_START = new RegExp(`(^|[\\s([{*_~:—“‘«${UNSPACED}]|(^|\\s)["'-])$`, "u");
const IN_WORD = /^[\p{sc=Latin}\p{sc=Greek}\p{N}([{]/u;
const MAX_OPEN_MARKS = 100;

const parser = new MarkdownIt({ html: false, linkify: true });
parser.disable(["entity", "reference", "lheading"]); // each would swallow text that models mean
parser.linkify.set({ fuzzyLink: false, fuzzyEmail: false }); // main.py is no address
parser.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url);

// CommonMark takes the stars of 2**3 + 4**2 for bold. Here emphasis starts and ends only at a word's edge.
parser.inline.State = class extends parser.inline.State {
  scanDelims(start, canSplitWord) {
    const run = super.scanDelims(start, canSplitWord);
    const mark = this.src[start];
    const before = this.src.slice(Math.max(0, start - 2), start);
    const after = this.src.slice(start + run.length, start + run.length + 2);
    const isBold = mark === "*" && run.length > 1;
    const pairs = ({ open, marker, length }) =>
      open && marker === mark.charCodeAt(0) && (length === run.length || Math.max(length, run.length) === 3);
    const isDunder = mark === "_" && run.length === 2;
    run.can_open &&= !isDunder && WORD_START.test(before) && !(isBold ? /^([)\]},]|\/\*)/ : /^[)\]},./]/).test(after);
    run.can_close &&= !(isBold ? /[([{\\]$/ : /[([{\\/]$/).test(before) && !IN_WORD.test(after);
    run.can_close ||= isBold && before.endsWith(":");
    run.can_close &&= this.delimiters.slice(-MAX_OPEN_MARKS).some(pairs);
    return run;
  }
};

// A backslash is an escape only before a mark of emphasis, code or a table. C:\dir\.ssh keeps its own.
parser.inline.ruler.before("escape", "backslash", (state, isSilent) => {
  if (!/^\\[^*_`|]/.test(state.src.slice(state.pos, state.pos + 2))) return false;
  if (!isSilent) state.pending += "\\";
  state.pos += 1;
  return true;
});

export function render(parent, text) {
  patch(parent, build(element("div"), parser.parse(alignFences(text), {})));
}

function build(root, tokens) {
  const open = [root];
  for (const token of tokens) {
    if (token.nesting > 0) open.push(open.at(-1).appendChild(container(token, open.at(-1))));
    else if (token.nesting < 0) open.pop();
    else if (token.type === "inline") build(open.at(-1), token.children);
    else open.at(-1).append(leaf(token));
  }
  return root;
}

function container(token, parent) {
  if (token.tag === "a") return link(token.attrGet("href"));
  // A list that is written as 1, 1, 1 counts up.
  if (token.tag === "li" && token.info && Number(token.info) !== parent.start) return element("li", { value: token.info });
  if (token.tag === "ol") return element("ol", { start: token.attrGet("start") ?? 1 });
  if (token.type === "heading_open") return element(`h${Math.min(token.markup.length + 1, 6)}`);
  return element(token.tag);
}

function leaf({ type, content, info, attrs }) {
  if (type === "fence" || type === "code_block") return codeBlock(info.trim(), content.replace(/\n$/, ""));
  if (type === "code_inline") return element("code", {}, content);
  if (type === "image") return link(attrs[0][1], content || attrs[0][1]);
  if (type === "hr") return element("hr");
  return type.endsWith("break") ? "\n" : content;
}

function link(href, ...label) {
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, ...label);
}

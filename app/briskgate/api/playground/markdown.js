// A reply's Markdown as elements. HTML stays text, and an image becomes a link, so nothing runs or loads.

import { codeBlock, element, patch } from "./elements.js";
import { alignFences } from "./fences.js";
import MarkdownIt from "./vendor/markdown-it.js";

const parser = new MarkdownIt({ html: false, linkify: true });
parser.disable(["entity", "reference", "lheading"]); // each would swallow text that models mean
parser.linkify.set({ fuzzyLink: false, fuzzyEmail: false }); // main.py is no address
parser.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url);

// CommonMark takes the stars of 2**3 + 4**2 for bold. Here emphasis starts and ends only at a word's edge.
parser.inline.State = class extends parser.inline.State {
  scanDelims(start, canSplitWord) {
    const run = super.scanDelims(start, canSplitWord);
    const before = this.src[start - 1] ?? " ";
    const after = this.src[start + run.length] ?? " ";
    const isDunder = this.src[start] === "_" && run.length === 2;
    run.can_open &&= !(isDunder || /[A-Za-z0-9)\]}.\\^+=/]/.test(before) || /[)\]},./]/.test(after));
    run.can_close &&= !(isDunder || /[([{\\/]/.test(before) || /[A-Za-z0-9([{]/.test(after));
    return run;
  }
};

export function render(parent, text) {
  patch(parent, build(element("div"), parser.parse(alignFences(text), {})));
}

function build(root, tokens) {
  const open = [root];
  for (const token of tokens) {
    if (token.nesting > 0) open.push(open.at(-1).appendChild(container(token)));
    else if (token.nesting < 0) open.pop();
    else if (token.type === "inline") build(open.at(-1), token.children);
    else open.at(-1).append(leaf(token));
  }
  return root;
}

function container(token) {
  if (token.tag === "a") return link(token.attrGet("href"));
  if (token.tag === "li" && token.info) return element("li", { value: Number(token.info) });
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

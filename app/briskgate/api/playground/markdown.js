// The Markdown that chat models write, as elements. HTML stays text, and an image becomes a link.

import { element } from "./elements.js";

const FENCE = /^\s*(`{3,}|~{3,})\s*([^`\s]*)[^`]*$/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])( *\1){2,} *$/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)]) +/;
const QUOTE = /^ {0,3}> ?/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;
const MAX_DEPTH = 12;
// Each span has a bounded length, so that an unclosed mark costs little.
const SPAN = new RegExp(
  [
    /\\(?<escaped>[\\`*_~[\]#|>])/,
    /(?<ticks>`{1,3})(?<code>[^`].{0,2000}?)\k<ticks>/,
    /!?\[(?<label>[^[\]]{0,500})\]\((?<url>https?:\/\/[^\s()]{1,2000})\)/,
    /\*\*(?<strong>\S(?:.{0,2000}?\S)??)\*\*(?!\*)/,
    /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_](?:.{0,2000}?[^\s*_])??)\k<mark>(?![\w*])/,
    /~~(?<del>\S.{0,2000}?)~~/,
  ].map((pattern) => pattern.source).join("|"),
  "g",
);

// Keeps the elements of the blocks that have not changed, and so any selection or focus in them.
export function render(parent, text) {
  const found = [...blocks(text.split(/\r?\n/), 0)];
  let kept = 0;
  while (kept < found.length && parent.children[kept]?.source === found[kept].source) kept += 1;
  while (parent.children.length > kept) parent.lastChild.remove();
  for (const { source, build } of found.slice(kept)) parent.append(Object.assign(build(), { source }));
}

function* blocks(lines, depth) {
  for (let start = 0; start < lines.length; ) {
    const [stop, build] = lines[start].trim() ? readBlock(lines, start, depth) : [start + 1];
    if (build) yield { source: lines.slice(start, stop).join("\n"), build };
    start = stop;
  }
}

// Returns the line after the block, and what builds it.
function readBlock(lines, start, depth) {
  const line = lines[start];
  const until = (isEnd) => {
    let stop = start + 1;
    while (stop < lines.length && !isEnd(lines[stop], stop)) stop += 1;
    return stop;
  };
  const [, fence, language] = FENCE.exec(line) ?? [];
  if (fence) {
    const stop = until((each) => each.trim().startsWith(fence) && /^[`~]+$/.test(each.trim()));
    const code = lines.slice(start + 1, stop).map((each) => dedent(each, indentOf(line)));
    return [stop + 1, () => codeBlock(language, code.join("\n"))];
  }
  const [, level, title] = HEADING.exec(line) ?? [];
  if (level) return [start + 1, () => element(`h${Math.min(level.length + 1, 6)}`, {}, ...spans(title))];
  if (RULE.test(line)) return [start + 1, () => element("hr")];
  if (QUOTE.test(line) && depth < MAX_DEPTH) {
    const stop = until((each) => !QUOTE.test(each));
    const quoted = lines.slice(start, stop).map((each) => each.replace(QUOTE, ""));
    return [stop, () => nested("blockquote", quoted, depth)];
  }
  if (ITEM.test(line) && depth < MAX_DEPTH) {
    const goesOn = (each) => ITEM.test(each) && isNumbered(each) === isNumbered(line);
    const stop = until((each) => each.trim() && indentOf(each) <= indentOf(line) && !goesOn(each));
    return [stop, () => list(lines.slice(start, stop), depth)];
  }
  if (opensTable(lines, start)) {
    const stop = until((each) => !each.includes("|"));
    return [stop, () => table(lines.slice(start, stop))];
  }
  const opensBlock = (each) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((kind) => kind.test(each));
  const stop = until((each, at) => !each.trim() || opensBlock(each) || opensTable(lines, at));
  return [stop, () => element("p", {}, ...spans(lines.slice(start, stop).join("\n")))];
}

const indentOf = (line) => line.length - line.trimStart().length;
const dedent = (line, most) => line.slice(Math.min(most, indentOf(line)));
const isNumbered = (item) => /^ *\d/.test(item);
const opensTable = (lines, at) => lines[at].includes("|") && TABLE_RULE.test(lines[at + 1] ?? "");

function nested(tag, lines, depth) {
  return element(tag, {}, ...[...blocks(lines, depth + 1)].map(({ build }) => build()));
}

function list(lines, depth) {
  const items = [];
  let width;
  for (const line of lines) {
    const opensItem = ITEM.test(line) && indentOf(line) <= indentOf(lines[0]);
    if (opensItem) width = ITEM.exec(line)[0].length;
    if (opensItem) items.push([line.slice(width)]);
    else items.at(-1).push(dedent(line, width));
  }
  const children = items.map((item) => nested("li", item, depth));
  if (!isNumbered(lines[0])) return element("ul", {}, ...children);
  return element("ol", { start: parseInt(lines[0], 10) }, ...children);
}

function table([header, , ...rows]) {
  const row = (tag, line) => {
    const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
    return element("tr", {}, ...cells.map((cell) => element(tag, {}, ...spans(cell.trim()))));
  };
  return element("table", {}, row("th", header), ...rows.map((line) => row("td", line)));
}

function codeBlock(language, text) {
  const code = element("code", {}, text);
  const copy = element("button", { type: "button" }, "Copy");
  copy.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(text);
    } catch { // over plain HTTP there is no clipboard
      getSelection().selectAllChildren(code);
      if (!document.execCommand("copy")) return;
    }
    copy.textContent = "Copied";
    setTimeout(() => (copy.textContent = "Copy"), 1500);
  });
  return element("figure", {}, element("figcaption", {}, language, copy), element("pre", {}, code));
}

function* spans(text, depth = 0) {
  let end = 0;
  for (const { 0: whole, index, groups } of depth < MAX_DEPTH ? text.matchAll(SPAN) : []) {
    yield text.slice(end, index);
    end = index + whole.length;
    const tag = ["strong", "em", "del"].find((name) => groups[name]);
    if (tag) yield element(tag, {}, ...spans(groups[tag], depth + 1));
    else if (groups.code) yield element("code", {}, groups.code);
    else if (groups.url) yield link(groups.url, groups.label || groups.url);
    else yield groups.escaped;
  }
  yield text.slice(end);
}

function link(href, label) {
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, label);
}
